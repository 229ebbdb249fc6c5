"""The ANF paper's baseline: the same ResNet-20 and recipe, with an ordinary first layer.

python -m anf_jax.main --config=configs/resnet20_baseline.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "code") -> ConfigDict:
    config = load_config(f"resnet20_anf:{variant}")
    config.model.first_layer.update(kernel=3, filters=16, pool=1)
    return config
