"""Convolution with PyTorch's conventions."""

from jax import Array, lax


def conv2d(x: Array, kernel: Array, stride: int = 1, padding: int | str = 0) -> Array:
    """Cross-correlate (N, H, W, C) with an HWIO kernel. One with fewer inputs is grouped."""
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        padding if isinstance(padding, str) else [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )
