"""Run PyTorch at one precision, whatever TF32 and autocast settings its user has chosen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from anf_jax.runtime.precision import Precision

_GPU_OPERATORS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
_CPU_OPERATORS = (
    torch.backends.mkldnn.matmul,
    torch.backends.mkldnn.conv,
    torch.backends.mkldnn.rnn,
)


@contextmanager
def use_torch_precision(precision: Precision, device: torch.device) -> Iterator[None]:
    """Override the process's settings, and restore them afterwards."""
    allows_tf32 = precision is not Precision.FLOAT32 and device.type == "cuda"
    with ExitStack() as stack:
        for operator in (*_GPU_OPERATORS, *_CPU_OPERATORS):
            stack.callback(_restore_operator_precision, operator, operator.fp32_precision)
        # PyTorch also has two older flags. It raises if one is read while it disagrees with the
        # newer settings, and torch.compile reads them, so they change too wherever they agree.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
        with suppress(RuntimeError):
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = allows_tf32
        for operator in _GPU_OPERATORS:
            operator.fp32_precision = "tf32" if allows_tf32 else "ieee"
        for operator in _CPU_OPERATORS:
            operator.fp32_precision = "ieee"
        with torch.autocast(device.type, torch.float16, enabled=precision is Precision.FLOAT16):
            yield


def _restore_operator_precision(operator: Any, value: str) -> None:
    """Reading gives the inherited value, so inherit again if that gives the same one."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != value:
        operator.fp32_precision = value
