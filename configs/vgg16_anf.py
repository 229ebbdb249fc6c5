"""VGG-16 with ANF, whose pool is its only one.

python -m anf_jax.main --config=configs/vgg16_anf.py

The pool has stride 2, as in Table I; the variant `:anf1` has stride 1.
"""

from ml_collections import ConfigDict

from anf_jax.config import load_config
from anf_jax.errors import require_known


def get_config(variant: str = "anf2") -> ConfigDict:
    require_known("variant", variant, ("anf2", "anf1"))
    config = load_config("vgg16_baseline")
    config.model.strides = "1,1,1,1,1"
    config.model.first_layer.update(kernel=15, filters=256, pool=5)
    config.model.first_layer.pool_stride = 2 if variant == "anf2" else 1
    return config
