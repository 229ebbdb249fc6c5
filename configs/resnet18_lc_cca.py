"""LC-CCA: train on counter-attacked PGD images, and classify the counter-attacked image.

python -m anf_jax.main --config=configs/resnet18_lc_cca.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_sat:{variant}")
    config.train.update(objective="lc-cca", label_smoothing=0.2)
    config.eval.defense = "lc-cca"
    return config
