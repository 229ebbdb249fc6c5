"""The analyses by name."""

from typing import Any

from anf_jax.analysis import (
    accuracy,
    counter_attack,
    decision_regions,
    feature_maps,
    filters,
    gallery,
    layers,
    loss_surface,
    spectra,
)
from anf_jax.models.classifier import Classifier

ANALYSES = {
    "filters": filters.plan,
    "gallery": gallery.plan,
    "feature_maps": feature_maps.plan,
    "layers": layers.plan,
    "spectra": spectra.plan,
    "noise": accuracy.against_noise,
    "radius": accuracy.against_radius,
    "counter_attack": counter_attack.plan,
    "loss_surface": loss_surface.plan,
    "decision_regions": decision_regions.plan,
}


def obstacle(name: str, model: Any) -> str:
    """Why a model cannot have an analysis. Those not named here need only its logits."""
    inside = name in ("filters", "feature_maps", "layers", "spectra", "loss_surface")
    if inside and not isinstance(model, Classifier):
        return "it looks inside one of our own networks."
    if name in ("filters", "feature_maps", "spectra") and not model.network.first_layer.kernel:
        return "the network has no first layer of ours."
    if name == "decision_regions" and getattr(model, "randomized", False):
        return "a random model has no fixed regions."
    needs_features = name == "counter_attack" and not hasattr(model, "features")
    return "it needs the model in two parts, as anf_jax.FeatureModel." if needs_features else ""
