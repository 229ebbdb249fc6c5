"""ANF ResNet-20 on CIFAR-10: Table I of Suresh et al. (2024). These are the defaults.

python -m anf_jax.main --config=configs/resnet20_anf.py

The variant `:text` has the schedule that the paper's text gives; its released code has ours.
`:cifar100` changes the data, and `:full_analysis` has the paper's resolutions for the figures.
Measured times and scores are in docs/results.md.
"""

from ml_collections import ConfigDict

from anf_jax.config import default_config
from anf_jax.errors import require_known


def get_config(variant: str = "code") -> ConfigDict:
    require_known("variant", variant, ("code", "text", "cifar100", "full_analysis"))
    config = default_config()
    config.eval.attacks = "fgsm,pgd-foolbox,pgd,apgd,gaussian,autoattack"
    if variant == "cifar100":
        config.data.source = "cifar100"
    if variant == "full_analysis":
        config.analysis.update(samples=10_000, deepview_samples=300)
        config.analysis.update(surface_points=51, surface_samples=10_000)
    if variant == "text":
        config.train.learning_rate = 0.01
        config.train.cosine_epochs = 160
    return config
