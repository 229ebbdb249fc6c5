"""A PyTorch module under an accelerator's settings, on the GPU if PyTorch has one."""

import logging

import numpy as np
import pytest

import anf_jax
from tests.support import LinearProblem

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("accelerator_settings", "default_device")]
PROBLEM = LinearProblem(shape=(6, 5, 3))
EPS = PROBLEM.radius("linf")
TRUTH = PROBLEM.distances("linf") > EPS


@pytest.fixture
def module(torch):
    convolution = torch.nn.Conv2d(3, 5, (6, 5))
    weights = torch.tensor(PROBLEM.weights.reshape(6, 5, 3, 5)).permute(3, 2, 0, 1).contiguous()
    convolution.weight.data, convolution.bias.data = weights, -weights.sum((1, 2, 3)) / 2
    layers = convolution, torch.nn.Flatten()
    return torch.nn.Sequential(*layers).eval().to("cuda" if torch.cuda.is_available() else "cpu")


def evaluate(module, **options):
    options = {"eps": EPS, "attacks": "apgd-t:steps=10"} | options
    return anf_jax.evaluate(module, PROBLEM.images, PROBLEM.labels, **options)


def get_settings(torch):
    backends = torch.backends
    operators = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    return [operator.fp32_precision for operator in operators]


@pytest.mark.parametrize("api", ["older", "newer"])
def test_search_is_in_float16_and_verification_in_float32_whatever_the_caller_set(
    api, module, torch, request
):
    if api == "older":
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("medium")
    else:
        request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
        torch.backends.fp32_precision = "tf32"
    settings, passes, device_type = get_settings(torch), set(), module[0].weight.device.type

    def record_pass(_, inputs, output):
        passes.add((output.requires_grad, output.dtype, set(get_settings(torch)) == {"ieee"}))

    module.register_forward_hook(record_pass)
    with torch.autocast(device_type, torch.bfloat16):
        report = evaluate(module, attacks="clean")
        assert {(dtype, is_exact) for _, dtype, is_exact in passes} == {(torch.float32, True)}
        report = evaluate(module)
        assert torch.is_autocast_enabled(device_type)
    np.testing.assert_array_equal(report.robust, TRUTH)
    assert (True, torch.float16) in {(has_graph, dtype) for has_graph, dtype, _ in passes}
    assert get_settings(torch) == settings
    assert api == "newer" or torch.get_float32_matmul_precision() == "medium"


def test_no_buffer_is_read_through_numpy_or_on_another_device(module, monkeypatch):
    from anf_jax.models.torch_bridge import TorchFunction

    class DeviceBuffer:
        """What XLA passes on a GPU: it has no array interface."""

        def __init__(self, buffer):
            self.shape, self.__dlpack__ = buffer.shape, buffer.__dlpack__
            self.__dlpack_device__ = buffer.__dlpack_device__

    def wrap_buffers(callback):
        def call(bridge, options, context, *buffers):
            ordinals.add(context.device_ordinal)
            callback(bridge, options, context, *map(DeviceBuffer, buffers))

        return call

    ordinals = set()
    for name in ("forward", "backward"):
        monkeypatch.setattr(TorchFunction, name, wrap_buffers(getattr(TorchFunction, name)))
    np.testing.assert_array_equal(evaluate(module, attacks="fab").robust, TRUTH)
    assert ordinals == {0}


def test_square_never_sees_logits_that_were_rounded_to_float16(module, torch):
    dtypes = set()
    module.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    assert not evaluate(module, attacks="square:steps=30").robust.all()
    assert dtypes == {torch.float32}


def test_a_module_that_overflows_gets_the_true_verdicts(module):
    module[0].weight.data *= 1e6
    module[0].bias.data *= 1e6
    np.testing.assert_array_equal(evaluate(module).robust, TRUTH)


@pytest.mark.slow
def test_a_compiled_module_gets_the_true_verdicts(module, torch):
    compiled = torch.compile(
        module, backend="inductor" if module[0].weight.is_cuda else "aot_eager"
    )
    np.testing.assert_array_equal(evaluate(compiled).robust, TRUTH)


def test_the_batch_halves_when_pytorch_runs_out_of_memory(module, torch, caplog):
    def limit_memory(_, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    module.register_forward_pre_hook(limit_memory)
    with caplog.at_level(logging.INFO, "anf_jax"):
        np.testing.assert_array_equal(evaluate(module, batch_size=16).robust, TRUTH)
    assert "Continuing with 8" in caplog.text
