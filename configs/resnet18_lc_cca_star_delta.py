"""LC-CCA*_delta: as LC-CCA*, with 2/255 more room around the clean image.

python -m anf_jax.main --config=configs/resnet18_lc_cca_star_delta.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_lc_cca_star:{variant}")
    config.train.delta = "2/255"
    return config
