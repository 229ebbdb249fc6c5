"""The threat model: a ball around each image, cut off at the pixel range."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

TINY = 1e-12
ORDERS = {"linf": jnp.inf, "l2": 2, "l1": 1}
DUAL = {"linf": "l1", "l2": "l2", "l1": "linf"}
HALVINGS = 24  # The bits of a float32.


def per_image(values: Array, like: Array) -> Array:
    """Give (N,) values the trailing axes of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def select[T](chosen: Array, new: T, old: T) -> T:
    """`new` for the chosen images and `old` for the rest, over pytrees of (N, ...) arrays."""
    return jax.tree.map(lambda a, b: jnp.where(per_image(chosen, a), a, b), new, old)


def length(x: Array, norm: str) -> Array:
    """Each image's `linf`, `l2` or `l1` norm."""
    flat = jnp.abs(x).reshape(len(x), -1)
    if norm == "l2":
        return jnp.sqrt(jnp.square(flat).sum(1))
    return flat.max(1) if norm == "linf" else flat.sum(1)


def room(x: Array, direction: Array) -> Array:
    """How far each pixel can go that way before it leaves [0, 1]."""
    return jnp.where(direction > 0, 1 - x, x)


def ration(
    amounts: Callable[[Array], Array], merit: Array, budget: Array | float, price: Array | float = 1
) -> Array:
    """`amounts(level)` at the lowest level at which each image's cost is within its budget.

    They must fall as the level rises, to nothing at the image's highest `merit`. Bisection is far
    quicker than a sort, and blending its last two levels spends the budget exactly, ties included.
    """

    def cost(level: Array) -> Array:
        return (price * amounts(per_image(level, merit))).reshape(len(merit), -1).sum(1)

    def halve(_: Array, levels: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = levels
        middle = (low + high) / 2
        return select(cost(middle) > budget, (middle, high), (low, middle))

    top = length(merit, "linf")
    low, high = lax.fori_loop(0, HALVINGS, halve, (jnp.zeros_like(top), top))
    spent, extra = cost(high), cost(low) - cost(high)
    share = jnp.clip((budget - spent) / jnp.where(extra > 0, extra, 1), 0, 1)
    more, less = (amounts(per_image(level, merit)) for level in (low, high))
    return less + per_image(share, merit) * (more - less)


def greedy_move(x: Array, slope: Array, budget: Array | float, price: Array | float = 1) -> Array:
    """Send pixels uphill to 0 or 1, the steepest first, until the budget is spent."""
    merit, space = jnp.abs(slope), room(x, slope)
    return jnp.sign(slope) * ration(lambda level: space * (merit > level), merit, budget, price)


def spread_move(x: Array, slope: Array, most: Array | float) -> Array:
    """A move in proportion to the slope, of `most` for the steepest pixel that is free to go."""
    peak = length(slope * (room(x, slope) > 0), "linf")
    return per_image(jnp.asarray(most), x) * (slope / per_image(jnp.where(peak > 0, peak, 1), x))


@struct.dataclass
class Ball:
    """All images within `radius` of each of the (N, H, W, C) `center` images, and inside [0, 1].

    There is one radius, or one for each image.
    """

    center: Array
    radius: Array | float
    norm: str = struct.field(pytree_node=False, default="linf")

    def project(self, x: Array) -> Array:
        delta = x - self.center
        if self.norm == "linf":
            radius = per_image(jnp.asarray(self.radius), x)
            x = jnp.clip(x, self.center - radius, self.center + radius)
        elif self.norm == "l1":
            # Onto ball and box at once: clipping afterwards would waste much of the radius.
            size, space = jnp.abs(delta), room(self.center, delta)
            kept = ration(lambda level: jnp.clip(size - level, 0, space), size, self.radius)
            x = self.center + jnp.sign(delta) * kept
        else:
            shrink = jnp.minimum(1, self.radius / jnp.maximum(length(delta, "l2"), TINY))
            x = self.center + delta * per_image(shrink, delta)
        return jnp.clip(x, 0, 1)

    def advance(self, x: Array, gradient: Array, size: Array | float) -> Array:
        """One projected step of steepest ascent. Non-finite gradient entries count as zero."""
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        if self.norm == "l1":
            return self.project(x + greedy_move(x, gradient, size))
        direction = jnp.sign(gradient) if self.norm == "linf" else self.unit(gradient)
        return self.project(x + per_image(jnp.asarray(size), x) * direction)

    def unit(self, x: Array) -> Array:
        """Each image scaled to norm 1, however small it is; zero stays zero."""
        peak = length(x, "linf")
        x = x / per_image(jnp.where(peak > 0, peak, 1), x)
        return x / per_image(jnp.maximum(length(x, self.norm), 1), x)

    def random_inside(self, keys: Array) -> Array:
        """A uniform draw from the ball, then clipped to the pixel range."""
        noise = self.noise(keys)
        if self.norm != "linf":
            volume = jax.vmap(jax.random.uniform)(fold_in(keys, 1))
            noise = self.unit(noise) * per_image(volume ** (1 / noise[0].size), noise)
        return self._along(noise, 1)

    def random_at(self, keys: Array, share: float) -> Array:
        """A random direction, followed for this share of the radius."""
        return self._along(self.unit(self.noise(keys)), share)

    def _along(self, direction: Array, share: float) -> Array:
        distance = per_image(jnp.asarray(share * self.radius), direction)
        return self.project(self.center + distance * direction)

    def noise(self, keys: Array) -> Array:
        """Its direction is uniform over the ball's surface."""
        shape = self.center.shape[1:]
        if self.norm == "linf":
            return jax.vmap(lambda key: jax.random.uniform(key, shape, minval=-1, maxval=1))(keys)
        draw = jax.random.normal if self.norm == "l2" else jax.random.laplace
        return jax.vmap(lambda key: draw(key, shape))(keys)


def fold_in(keys: Array, data: Array | int) -> Array:
    """Derive new keys from one key per image."""
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(data, keys.shape))
