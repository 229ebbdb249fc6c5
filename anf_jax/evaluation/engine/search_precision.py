"""Choose the fastest precision at which a model still gives its own logits."""

from typing import NamedTuple

import numpy as np

from anf_jax.attacks.protocol import Attack
from anf_jax.evaluation.compiled_model import CompiledModel
from anf_jax.evaluation.engine.verification import Verifier
from anf_jax.runtime.precision import Precision
from anf_jax.runtime.progress import log

MAX_RELATIVE_ERROR = 0.01  # Of the typical distance between an image's logits.
TOLERANCE_PER_ERROR = 3  # Attacked images have larger errors than the few that are compared.


class SearchPrecision(NamedTuple):
    """A margin of the search is trusted once it is `margin_tolerance` or more from zero."""

    precision: Precision
    margin_tolerance: float


def list_reduced_precisions(model: CompiledModel, attack: Attack) -> tuple[Precision, ...]:
    """Return the precisions below float32 that `attack` may search at, fastest first."""
    # A minimum-norm attack converges onto the boundary, which rounding blurs. A small probability
    # underflows, and its logarithm is what is attacked. Gaussian noise never calls the model.
    if attack.minimal or model.returns_probabilities or not any(attack.passes(model.class_count)):
        return ()
    # torch.autocast rounds the logits too. Square, which follows their small differences, then
    # takes about half as much off a margin.
    rounds_scores = model.torch_device_type is not None and not attack.uses_gradients
    return tuple(
        precision
        for precision in model.platform.reduced_precisions
        if not (rounds_scores and precision is Precision.FLOAT16)
    )


def select_search_precision(
    verifier: Verifier, gradient_mode: str, precisions: tuple[Precision, ...], images: np.ndarray
) -> SearchPrecision:
    """Return the first of `precisions` whose logits on a few clean `images` are near float32's.

    That catches a model that overflows, or whose decisions depend on the rounding, on most images.
    The engine repeats any other image's attack at full precision when that goes wrong.
    """
    model, size = verifier.model, verifier.batch_sizes.tail
    platform, rows = model.platform, np.arange(size).clip(max=len(images) - 1)

    def compute_logits(precision: Precision) -> np.ndarray:
        function = model.get_logits_function(gradient_mode, precision, size, verifier.device)
        return verifier.classify_batch(images[rows], rows, len(images), function=function)[0]

    expected = compute_logits(Precision.FLOAT32)
    is_finite = np.isfinite(expected)  # A class may be masked with -inf.
    max_error = MAX_RELATIVE_ERROR * np.median(_compute_spreads(expected, is_finite))
    for precision in precisions:
        with np.errstate(invalid="ignore"):
            error = _compute_spreads(compute_logits(precision) - expected, is_finite).max()
        if error <= max_error:
            tolerance = max(platform.margin_tolerance, TOLERANCE_PER_ERROR * float(error))
            return SearchPrecision(precision, tolerance)
        log.info(f"Not searching in {precision}, which changes the model's margins by {error:.3g}.")
    return SearchPrecision(Precision.FLOAT32, platform.margin_tolerance)


def _compute_spreads(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return each row's largest difference between two values of `mask`. A NaN propagates."""
    highest = values.max(1, where=mask, initial=-np.inf)
    return highest - values.min(1, where=mask, initial=np.inf)
