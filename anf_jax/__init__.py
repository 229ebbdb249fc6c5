"""Train published defences, and attack them or any other model.

Names are imported on first use, so that the command line starts without waiting for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anf_jax.config import default_config, load_config
    from anf_jax.errors import InputError
    from anf_jax.evaluation.report import Report
    from anf_jax.kernels.switch import accelerated
    from anf_jax.layers.first_layer import ANF
    from anf_jax.layers.masked_head import MaskedHead
    from anf_jax.models.adapters import FeatureModel
    from anf_jax.registry import register
    from anf_jax.runs.api import analyze, defend, evaluate_run, export, load, predict, report, train
    from anf_jax.runs.evaluate import (
        corruption_accuracy,
        evaluate,
        minimal_radii,
        robustness_curve,
        save_pngs,
        transfer_matrix,
    )
    from anf_jax.runtime.process import configure_process

__version__ = "0.2.0"
_HOMES = {
    "runs.evaluate": (
        *("evaluate", "robustness_curve", "minimal_radii"),
        *("transfer_matrix", "corruption_accuracy", "save_pngs"),
    ),
    "evaluation.report": ("Report",),
    "runs.api": (
        "load",
        "predict",
        "defend",
        "train",
        "evaluate_run",
        "analyze",
        "report",
        "export",
    ),
    "models.adapters": ("FeatureModel",),
    "config": ("load_config", "default_config"),
    "layers.first_layer": ("ANF",),
    "layers.masked_head": ("MaskedHead",),
    "registry": ("register",),
    "kernels.switch": ("accelerated",),
    "runtime.process": ("configure_process",),
    "errors": ("InputError",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
