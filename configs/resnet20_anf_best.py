"""ANF ResNet-20 with a better recipe: the paper's network, and no adversarial examples.

python -m anf_jax.main --config=configs/resnet20_anf_best.py

It trains for 40 epochs, and the variant `:long` for the paper's 200. How it was chosen, and what
it scores, is in docs/results.md.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config
from anf_jax.errors import require_known


def get_config(variant: str = "short") -> ConfigDict:
    require_known("variant", variant, ("short", "long"))
    config = load_config("resnet20_anf")
    config.data.update(crop_padding=2, noise="12/255")
    config.train.update(optimizer="muon", weight_decay=5e-4, schedule="linear", warmup_epochs=1.0)
    config.train.epochs = 40 if variant == "short" else 200
    return config
