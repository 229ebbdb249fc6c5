"""EfficientNet-B0 with ANF on CIFAR-10.

python -m anf_jax.main --config=configs/efficientnet_b0_anf.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("efficientnet_b0_baseline")
    config.model.first_layer.update(kernel=15, filters=256, pool=5)
    return config
