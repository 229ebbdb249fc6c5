"""Spectra of noise at the input and after the first layer (Suresh et al., 2024, Figures 7, 8)."""

import jax
import numpy as np

from anf_jax.analysis.study import Arrays, Plan, Study
from anf_jax.kernels.switch import accelerated
from anf_jax.models.classifier import Classifier

SHOWN_CHANNELS = 12
RINGS = 10
HIGH_FREQUENCY = 0.25  # Cycles an input pixel: half of the highest that an image can hold.


def plan(study: Study) -> Plan:
    images = study.images.first(study.settings.analysis.samples)
    eps = study.settings.analysis.spectrum_eps

    def compute() -> Arrays:
        clean, attacked = study.attacked(study.bare, images, eps)
        noise = np.random.RandomState(study.settings.seed).normal(0, eps, clean.shape)
        noisy = {"gaussian": (clean + noise).clip(0, 1).astype(np.float32), "adversarial": attacked}
        return {
            f"{kind}_{name}": array
            for kind, changed in noisy.items()
            for name, array in noise_spectra(study.bare, clean, changed).items()
        }

    return Plan(images, study.depends_on(spectrum_eps=eps), compute)


def power_spectrum(noise: np.ndarray) -> np.ndarray:
    """(N, H, W, C) to (C, H, W), with frequency 0 at the centre. White noise gives its variance."""
    power = np.square(np.abs(np.fft.fft2(noise, axes=(1, 2), norm="ortho"))).mean(0)
    return np.fft.fftshift(power.transpose(2, 0, 1), axes=(1, 2))


def frequencies(shape: tuple[int, ...], spacing: int = 1) -> np.ndarray:
    """Each spectrum entry's distance from the centre, for samples `spacing` input pixels apart."""
    rows, columns = (np.fft.fftshift(np.fft.fftfreq(length, spacing)) for length in shape)
    return np.hypot(rows[:, None], columns)


def radial_profile(power: np.ndarray, spacing: int = 1) -> np.ndarray:
    """Mean power in rings from 0 to 0.5 cycles a pixel, over that of the whole. NaN if empty."""
    ring = np.rint(frequencies(power.shape[1:], spacing) * 2 * RINGS).astype(int).ravel()
    totals = np.bincount(ring, power.mean(0).ravel(), RINGS + 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (totals / np.bincount(ring, minlength=RINGS + 1) / power.mean())[: RINGS + 1]


def high_frequency_share(power: np.ndarray, spacing: int = 1) -> float:
    high = frequencies(power.shape[1:], spacing) > HIGH_FREQUENCY
    return float(power[:, high].sum() / max(power.sum(), np.finfo(np.float32).tiny))


def noise_spectra(model: Classifier, clean: np.ndarray, noisy: np.ndarray) -> Arrays:
    """The first layer is not linear, so its noise is the difference between its two outputs."""
    first = model.network.first_layer
    spacing = first.stride * (first.pool_stride if first.pool > 1 else 1)
    pairs = zip(clean[:, None], noisy[:, None], strict=True)
    after = sum(power_spectrum(np.asarray(_first_layer_noise(model, *pair))) for pair in pairs)
    arrays = {}
    for place, power, step in [
        ("input", power_spectrum(noisy - clean), 1),
        ("first_layer", np.asarray(after) / len(clean), spacing),
    ]:
        arrays[place] = power[:SHOWN_CHANNELS]
        arrays[f"{place}_profile"] = radial_profile(power, step)
        arrays[f"{place}_high_share"] = np.array(high_frequency_share(power, step))
    return arrays


@jax.jit
def _first_layer_noise(model: Classifier, clean: jax.Array, noisy: jax.Array) -> jax.Array:
    return accelerated(model.taps)(noisy)[0] - accelerated(model.taps)(clean)[0]
