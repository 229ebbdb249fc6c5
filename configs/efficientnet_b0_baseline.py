"""EfficientNet-B0 on CIFAR-10: Table I of Suresh et al. (2024).

python -m anf_jax.main --config=configs/efficientnet_b0_baseline.py

The authors' strides are not published. These drop one of ImageNet's, and end at 2 x 2.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_baseline")
    config.model.update(backbone="efficientnet_b0", strides="1,1,2,2,1,2,1")
    config.model.first_layer.update(filters=32, stride=2, same=True, pool_padding=0)
    config.train.update(batch_size=256, optimizer="adamw", learning_rate=0.01, weight_decay=0.01)
    return config
