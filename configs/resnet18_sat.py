"""Standard adversarial training of ResNet-18, with the recipe of Ozfatura et al. (2021).

python -m anf_jax.main --config=configs/resnet18_sat.py

Every resnet18 config derives from this one, and takes its variants. `:cifar100` changes the data.
`:short` is a cheaper recipe for the same network, and `:continued` trains on from that run.
`:reduced` is a network of ResNet-20's cost, which made pretrained:cifar10_sat in half an hour on
one core. `:tuned` trains on from those weights for two epochs, and `:small` is a quick trial.
"""

from ml_collections import ConfigDict

from anf_jax.config import default_config
from anf_jax.errors import require_known

VARIANTS = ("cifar10", "cifar100", "short", "continued", "reduced", "tuned", "small")


def get_config(variant: str = "cifar10") -> ConfigDict:
    require_known("variant", variant, VARIANTS)
    config = default_config()
    config.data.validation_samples = 1000
    config.model.backbone = "resnet18"
    config.model.first_layer.update(kernel=3, filters=64, pool=1)
    config.train.update(epochs=120, schedule="step", weight_decay=5e-4)
    config.train.update(objective="adversarial", step_size="2/255")
    config.eval.update(attacks="adaptive,paper-pgd20,paper-pgd40", eps="linf:8/255")
    config.eval.update(checkpoint="best,last", mpsnr_attack="")
    config.analysis.update(eps="8/255", after_training="gallery,counter_attack")
    if variant == "cifar100":
        config.data.source = "cifar100"
    if variant in ("short", "continued", "reduced", "tuned"):
        config.train.update(epochs=16, optimizer="muon", schedule="linear", warmup_epochs=0.5)
        config.train.update(attack_steps=2, step_size="6/255")
        config.eval.checkpoint = "best"
    if variant in ("short", "continued"):
        config.train.update(epochs=20, dtype="bfloat16")
    if variant in ("continued", "tuned"):
        config.train.update(warmup_epochs=0.1, learning_rate=0.02)
    if variant == "continued":
        config.model.weights = "runs/resnet18_sat_short"
        config.train.epochs = 3
    if variant in ("reduced", "tuned"):
        config.data.crop_padding = 2
        config.model.update(backbone="resnet8", width=48)
        config.model.first_layer.update(kernel=4, filters=48, stride=2)
    if variant == "tuned":
        config.model.weights = "pretrained:cifar10_sat"
        config.train.epochs = 2
    if variant == "small":
        config.data.validation_samples = 256
        config.model.backbone = "resnet8"
        config.model.first_layer.update(filters=16, stride=2)
        config.train.update(epochs=2, batch_size=64, schedule="cosine")
        config.eval.update(checkpoint="last", samples=256)
    return config
