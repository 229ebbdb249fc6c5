"""WRN-28-10 on CIFAR-100, with an ordinary first layer.

python -m anf_jax.main --config=configs/wrn28_10_baseline.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("wrn28_10_anf")
    config.model.first_layer.update(kernel=3, filters=16, pool=1)
    return config
