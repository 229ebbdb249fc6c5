"""ResNet-50 with ANF on Tiny ImageNet.

python -m anf_jax.main --config=configs/resnet50_tiny_anf.py --config.data.source=DIR
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet50_tiny_baseline")
    config.model.first_layer.update(kernel=15, filters=256, pool=5)
    return config
