"""Oracle LC: the counter-attack stays near the clean image at test time too. Not deployable.

python -m anf_jax.main --config=configs/resnet18_lc_oracle.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_lc_cca_star:{variant}")
    config.train.label_smoothing = 0.1
    config.eval.defense = "oracle-lc"
    return config
