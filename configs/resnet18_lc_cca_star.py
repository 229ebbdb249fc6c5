"""LC-CCA*: as LC-CCA, but in training the counter-attack stays near the clean image.

python -m anf_jax.main --config=configs/resnet18_lc_cca_star.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_lc_cca:{variant}")
    config.train.update(objective="lc-cca-star", label_smoothing=0.05)
    return config
