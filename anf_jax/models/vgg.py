"""VGG with BatchNorm (Simonyan and Zisserman, 2015), ending in a global mean."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from anf_jax.errors import InputError
from anf_jax.layers.pooling import max_pool
from anf_jax.models.body import Body, Conv, Renaming

DOUBLINGS = 3


class VGG(Body):
    """A block is one convolution. A stage's stride is the max-pool that ends it; 1 is none."""

    first_bias: ClassVar[bool] = True
    torch_names: ClassVar[Renaming] = ((r"^(layer\d+\.\d+)\.(kernel|bias)$", r"\1.conv.\2"),)

    @nn.compact
    def __call__(self, x: Array, train: bool, keys: Array | None) -> Array:
        for stage, index, _ in self.positions():
            filters, name = self.width << min(stage, DOUBLINGS), f"layer{stage + 1}_{index}"
            conv = Conv(filters, 3, 1, self.kernel_init, use_bias=True, name=name)
            x = self.tap(nn.relu(conv(x, train)))
            pool = self.strides[stage]
            if index == self.blocks[stage] - 1 and pool > 1:
                if min(x.shape[1:3]) < pool:
                    raise InputError(
                        f"The images are too small for the pool of VGG's stage {stage + 1}. "
                        "Raise data.image_size, or put a 1 there in model.strides."
                    )
                x = max_pool(x, pool, pool)
        return x.mean((1, 2), dtype=jnp.float32)
