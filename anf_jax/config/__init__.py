"""Defaults, config files and overrides, parsed once into typed, frozen settings.

Nothing here imports JAX, so `--help` and a mistyped flag are answered at once.
"""

from anf_jax.config.files import default_config, load_config

__all__ = ["default_config", "load_config"]
