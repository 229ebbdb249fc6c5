"""ResNet-50 with ANF on ImageNet, with the one-step adversarial training of Table II.

python -m anf_jax.main --config=configs/resnet50_imagenet_anf.py --config.data.source=DIR

The authors' strides and paddings are not published. These keep the baseline's resolution.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet50_imagenet_baseline")
    config.model.first_layer.update(kernel=15, filters=256, pool=5, padding=7, pool_padding=2)
    config.train.update(objective="adversarial", eps="4/255", attack_steps=1)
    return config
