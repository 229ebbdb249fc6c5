"""VGG-16 on CIFAR-10: Tables I and IV of Suresh et al. (2024).

python -m anf_jax.main --config=configs/vgg16_baseline.py
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_baseline")
    config.model.backbone = "vgg16"
    config.model.first_layer.filters = 64
    return config
