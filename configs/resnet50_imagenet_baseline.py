"""ResNet-50 on ImageNet: Table II of Suresh et al. (2024).

python -m anf_jax.main --config=configs/resnet50_imagenet_baseline.py --config.data.source=DIR

This is torchvision's and timm's network and normalisation, so their weights fit.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_baseline")
    config.data.update(source="imagenet2012", imagenet_crops=True, crop_padding=0)
    config.model.update(backbone="resnet50", mean="0.485,0.456,0.406", std="0.229,0.224,0.225")
    config.model.first_layer.update(kernel=7, filters=64, stride=2, padding=3)
    config.model.first_layer.update(pool=3, pool_stride=2, pool_padding=1)
    config.train.batch_size = 256
    return config
