"""LM-CCA: train with the oracle's latent mask, and mask against the counter-attack at test time.

python -m anf_jax.main --config=configs/resnet18_lm_cca.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_sat:{variant}")
    config.train.update(objective="lm", label_smoothing=0.1)
    config.eval.defense = "lm-cca,oracle-lm"
    return config
