"""TRADES (Zhang et al., 2019) with weight averaging: the baseline that a reviewer will ask for.

python -m anf_jax.main --config=configs/resnet18_trades.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config(variant: str = "cifar10") -> ConfigDict:
    config = load_config(f"resnet18_sat:{variant}")
    config.train.update(objective="trades", weight_averaging=0.999)
    return config
