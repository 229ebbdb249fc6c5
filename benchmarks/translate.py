"""The reference folder's small robust networks as JAX functions, from their PyTorch graphs."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from anf_jax.layers.convolution import conv2d

FUNCTIONS = {torch.relu: jax.nn.relu, operator.add: operator.add}
FUNCTIONS |= {operator.sub: operator.sub, operator.truediv: operator.truediv}


def to_jax(module: nn.Module) -> Callable[[jax.Array], jax.Array]:
    """The function takes (N, H, W, C) pixels."""
    traced = torch.fx.symbolic_trace(module)

    def model(images: jax.Array) -> jax.Array:
        values: dict[Any, Any] = {}
        for node in traced.graph.nodes:
            inputs = [values.get(argument, argument) for argument in node.args]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(traced).permute(0, 2, 3, 1).numpy()
            elif node.op == "call_module":
                values[node] = _layer(traced.get_submodule(node.target), *inputs)
            elif node.op == "call_function":
                values[node] = FUNCTIONS[node.target](*inputs)
            elif node.op == "call_method":
                values[node] = _layer(nn.Flatten(), inputs[0])
            else:
                values[node] = inputs[0] if inputs else images
        return values[node]

    return model


def _layer(layer: nn.Module, x: jax.Array) -> jax.Array:
    if isinstance(layer, nn.Conv2d):
        kernel = np.ascontiguousarray(layer.weight.permute(2, 3, 1, 0).numpy())
        return conv2d(x, kernel, layer.stride[0], layer.padding[0]) + layer.bias.numpy()
    if isinstance(layer, nn.Linear):
        return x @ np.ascontiguousarray(layer.weight.numpy().T) + layer.bias.numpy()
    if isinstance(layer, nn.Flatten):
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return {nn.ReLU: jax.nn.relu, nn.Sigmoid: jax.nn.sigmoid}[type(layer)](x)
