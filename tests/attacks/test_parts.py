import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

from anf_jax.attacks import losses
from anf_jax.attacks.apgd import MOST_CHECKPOINTS, checkpoints
from anf_jax.attacks.fab import move_to_plane
from anf_jax.attacks.pgd import ascend
from anf_jax.attacks.square import _pattern
from anf_jax.attacks.threat import Ball


def test_apgd_checkpoints():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert max(len(checkpoints(steps)) for steps in range(2000)) <= MOST_CHECKPOINTS


def test_losses_by_hand():
    logits, label, target = jnp.array([[1.0, 5.0, 2.0, -1.0]]), jnp.array([1]), jnp.array([0])
    assert losses.margin(logits, label).item() == 3
    assert losses.dlr(logits, label).item() == pytest.approx(-3 / 4)
    assert losses.targeted_dlr(logits, label, target).item() == pytest.approx(-4 / 5)
    softplus = jax.nn.softplus(losses.log_odds(logits, label))
    np.testing.assert_allclose(softplus, losses.cross_entropy(logits, label), rtol=1e-5)


def test_margin_follows_argmax_on_ties_and_rejects_nan_and_infinity():
    logits = jnp.array([[1, 1], [1, 1], [jnp.inf, 0], [1, jnp.nan], [1, -jnp.inf]])
    assert losses.margin(jnp.full((1, 2), -jnp.inf), jnp.array([0])) < 0
    right = losses.margin(logits, jnp.array([0, 1, 0, 0, 0])) > 0
    assert right.tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_projection_matches_a_root_search(norm):
    rng = np.random.default_rng(0)
    x = rng.uniform(-0.1, 1.1, (40, 50)).clip(0, 1)
    normal = rng.normal(size=x.shape) * (rng.random(x.shape) > 0.1)
    gaps = rng.normal(size=len(x)) * 12
    moves = jax.jit(move_to_plane, static_argnums=3)(x, normal, gaps, norm)
    missed = 0
    for pixels, w, gap, move in zip(x, normal, gaps, moves, strict=True):
        direction = -np.sign(gap) * (np.sign(w) if norm == "linf" else w)

        def moved(time, pixels=pixels, direction=direction):
            return np.clip(pixels + time * direction, 0, 1) - pixels

        def remaining(time, w=w, gap=gap, moved=moved):
            return gap + w @ moved(time)

        reachable = remaining(1e9) * gap < 0
        missed += not reachable
        np.testing.assert_allclose(
            move, moved(brentq(remaining, 0, 1e9) if reachable else 1e9), atol=1e-4
        )
    assert 0 < missed < 20


def test_square_pattern_of_side_three():
    cells = jnp.arange(-1, 4)
    pattern = _pattern(cells[:, None, None], cells[None, :, None], jnp.array(3), 5)[..., 0]
    upper, lower = np.array([[1, 5, 1]]), np.array([[1, 1, 1], [1, 5, 1]])
    expected = np.concatenate([upper / np.linalg.norm(upper), -lower / np.linalg.norm(lower)])
    np.testing.assert_allclose(pattern, np.pad(expected / np.sqrt(2), 1), atol=1e-6)


def test_ascent_reaches_the_best_corner():
    center = jnp.array([0.02, 0.5, 0.99, 0.5]).reshape(1, 2, 2, 1)
    slope = jnp.array([-1.0, 2.0, 3.0, 0.0]).reshape(center.shape)
    path = ascend(lambda x: (x * slope).sum((1, 2, 3)), center, Ball(center, 0.1), 4, 0.03)
    np.testing.assert_array_equal(path[0], center)
    np.testing.assert_allclose(path[-1].ravel(), [0, 0.6, 1, 0.5], atol=1e-6)


def test_l1_projection_matches_a_root_search():
    rng = np.random.default_rng(0)
    center = rng.uniform(-0.1, 1.1, (30, 50)).clip(0, 1)
    delta, radii = rng.normal(size=center.shape), np.linspace(0, 29, 30)
    found = jax.jit(Ball.project)(Ball(center, radii, "l1"), center + delta)
    for pixels, move, radius, projected in zip(center, delta, radii, found, strict=True):

        def shrunk(level, pixels=pixels, move=move):
            return np.clip(pixels + np.sign(move) * np.maximum(np.abs(move) - level, 0), 0, 1)

        def excess(level, pixels=pixels, radius=radius, shrunk=shrunk):
            return np.abs(shrunk(level) - pixels).sum() - radius

        level = brentq(excess, 0, 10) if excess(0) > 0 else 0
        np.testing.assert_allclose(projected, shrunk(level), atol=2e-6)


def test_l1_moves_fill_the_steepest_pixels_first_and_share_ties():
    x, slope = jnp.array([[0.9, 0.5, 0.4, 0.4, 0.5]]), jnp.array([[4.0, 3.0, -2.0, -2.0, 0.0]])
    step = Ball(x, 1.0, "l1").advance(x, slope, 1.0) - x
    np.testing.assert_allclose(step, [[0.1, 0.5, -0.2, -0.2, 0]], atol=1e-6)
    for gap, move in ((-1.0, [0.1, 0.2, 0, 0, 0]), (99.0, [-0.9, -0.5, 0.6, 0.6, 0])):
        found = move_to_plane(x, slope, jnp.array([gap]), "l1")
        np.testing.assert_allclose(found, [move], atol=1e-6)


def test_random_points_fill_the_l1_ball_evenly():
    """In two dimensions a quarter of the ball lies within half its radius."""
    ball = Ball(jnp.full((4000, 2), 0.5), 0.4, "l1")
    points = np.abs(ball.random_inside(jax.random.split(jax.random.key(0), 4000)) - 0.5)
    assert (points.sum(1) < 0.2).mean() == pytest.approx(1 / 4, abs=0.02)
    assert (points[:, 0] > 0.2).mean() == pytest.approx(1 / 4, abs=0.02)


def test_l1_ascent_as_training_runs_it_reaches_the_best_corner():
    center = jnp.array([0.1, 0.5, 0.8, 0.5]).reshape(1, 2, 2, 1)
    slope = jnp.array([-2.0, 1.0, 3.0, 0.0]).reshape(center.shape)
    path = ascend(lambda x: (x * slope).sum((1, 2, 3)), center, Ball(center, 0.4, "l1"), 4, 0.1)
    np.testing.assert_allclose(path[-1].ravel(), [0, 0.6, 1, 0.5], atol=1e-6)
