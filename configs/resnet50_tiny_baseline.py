"""ResNet-50 on Tiny ImageNet: Table II of Suresh et al. (2024).

python -m anf_jax.main --config=configs/resnet50_tiny_baseline.py --config.data.source=DIR
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_baseline")
    config.data.source = "tiny-imagenet-200"
    config.model.backbone = "resnet50"
    config.model.first_layer.filters = 64
    config.train.update(epochs=300, weight_decay=5e-4)
    return config
