"""The compressive counter-attack (CCA) of Ozfatura et al. (2021), equation 7."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from anf_jax.attacks.pgd import ascend
from anf_jax.attacks.threat import Ball
from anf_jax.config.settings import Masking


@dataclass(frozen=True)
class CounterAttack:
    """Signed descent on the L1 norm of the penultimate features."""

    steps: int = 10
    eps: float = 8 / 255
    step_size: float = 2 / 255

    @classmethod
    def of(cls, masking: Masking) -> "CounterAttack":
        return cls(masking.cca_steps, masking.cca_eps, masking.cca_step_size)

    def path(
        self, features: Callable[[Array], Array], observed: Array, ball: Ball | None = None
    ) -> Array:
        """Every iterate from `observed` on. They stay within `eps` of it, or in the given ball."""

        def sparsity(x: Array) -> Array:
            z = features(x)
            # jnp.abs has slope 1 at zero, which would push on features that are already off.
            return -(z * jnp.sign(lax.stop_gradient(z))).sum(1)

        ball = Ball(observed, self.eps) if ball is None else ball
        return ascend(sparsity, observed, ball, self.steps, self.step_size)

    def __call__(
        self, features: Callable[[Array], Array], observed: Array, ball: Ball | None = None
    ) -> Array:
        return self.path(features, observed, ball)[-1]
