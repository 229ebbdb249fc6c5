"""A demonstration that needs no download: the whole job on 1,797 small handwritten digits.

launch/run.sh --config=configs/quickstart.py
"""

from ml_collections import ConfigDict

from anf_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.note = (
        "This was a demonstration on scikit-learn's digits; its figures say nothing about the "
        "papers.\nFor the real job, use --config=configs/resnet20_anf.py."
    )
    config.data.update(source="digits", flip=False, crop_padding=2)
    config.model.first_layer.filters = 64
    config.train.update(epochs=8, batch_size=64, learning_rate=0.05, warmup_epochs=1.0)
    config.eval.update(attacks="fgsm,pgd,apgd,gaussian", eps="linf:8/255", samples=256)
    config.analysis.update(eps="8/255", samples=32)
    return config
