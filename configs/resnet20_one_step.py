"""A plain ResNet-20 with one-step adversarial training at 1/255: our pick for small radii.

python -m anf_jax.main --config=configs/resnet20_one_step.py

It has the optimiser and the schedule of resnet20_anf_best, and no noise. A step passes through the
network twice, so its 20 epochs match that recipe's 40.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet20_anf_best")
    config.data.noise = "0"
    config.model.first_layer.update(kernel=3, filters=16, pool=1)
    config.train.update(objective="adversarial", attack_steps=1, eps="linf:1/255", epochs=20)
    return config
