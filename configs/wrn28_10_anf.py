"""WRN-28-10 with ANF on CIFAR-100: Table I of Suresh et al. (2024).

python -m anf_jax.main --config=configs/wrn28_10_anf.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_anf")
    config.data.source = "cifar100"
    config.model.backbone = "wrn28_10"
    return config
