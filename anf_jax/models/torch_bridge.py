"""A PyTorch module as a JAX function. PyTorch does the work, on the device where the module is.

The two exchange tensors by DLPack, and on a GPU they queue their work on XLA's stream, so nothing
passes through the host. A gradient reuses the graph of its forward pass.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anf_jax.data.decoding import Framing
from anf_jax.errors import InputError, cause_of
from anf_jax.models.outputs import logits_in
from anf_jax.models.torch_precision import use_torch_precision
from anf_jax.runtime.precision import Precision, get_precision

ROUNDINGS = ("round", "floor", "ceil", "trunc", "fix", "sign")
CASTS = ("to", "type", "byte", "char", "short", "int", "long", "float", "double")
BATCH_DEPENDENT = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
DLPACK_CPU = 1


class PassOptions(NamedTuple):
    precision: Precision
    keep_graph: bool


def get_example_tensor(module: nn.Module) -> Tensor:
    """Return a tensor with the device and the floating-point type that the module takes."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))


class TorchFunction:
    """Takes (N, H, W, C) where `pictures`, and otherwise whatever the function takes.

    On a CPU, rows of NaN stand for empty slots and cost nothing. A random module is given one
    image at a time, with its generator seeded from the key.
    """

    def __init__(self, function: Any, pictures: bool, straight_through: bool = False) -> None:
        self.function, self.pictures, self.straight_through = function, pictures, straight_through
        owner = getattr(function, "__self__", function)
        self._module = owner if isinstance(owner, nn.Module) else nn.Module().eval()
        if any(m.training and isinstance(m, BATCH_DEPENDENT) for m in self._module.modules()):
            raise InputError(
                "The module is in training mode, where an image's logits depend on its batch. "
                "Call module.eval() first."
            )
        self._like = get_example_tensor(self._module)
        self.device = self._like.device
        self._last_graph: tuple[Precision, Tensor, Tensor] | None = None
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._channels_last, self.is_random, self.rounds = True, False, False
        self._no_gradient = ""
        # As an operand, the weights' digest becomes part of the key for stored progress.
        digest = hashlib.sha256(repr(self._module).encode())
        for tensor in self._module.state_dict().values():
            if isinstance(tensor, Tensor):
                digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        self._digest = np.frombuffer(digest.digest(), np.uint8)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        seed = jnp.zeros(0, jnp.uint32) if key is None else jax.random.key_data(key)
        return _apply(self, get_precision(), jnp.asarray(x, jnp.float32), seed)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of one row. The first call tries the module out."""
        if shape not in self._shapes:
            probe = np.random.RandomState(0).random((2, *shape)).astype(np.float32)
            try:
                self._shapes[shape] = self._try_out(probe)
            except Exception:  # It may take views that need the ordinary memory order.
                self._channels_last = False
                try:
                    self._shapes[shape] = self._try_out(probe)
                except Exception as error:
                    given = (shape[2], *shape[:2]) if self._transposes(probe) else shape
                    raise InputError(
                        f"The module failed on inputs of shape {given} ({cause_of(error)}). It "
                        "must take a batch of such inputs, with values in [0, 1]."
                    ) from error
        return self._shapes[shape]

    def _try_out(self, probe: np.ndarray) -> tuple[int, ...]:
        with (
            _seeded(self._like, np.zeros(1, np.uint32)),
            use_torch_precision(Precision.FLOAT32, self.device),
            _disable_compilation(),
        ):
            with torch.no_grad():
                first, second = (self._run(torch.from_numpy(probe)) for _ in range(2))
            difference = (first - second).nan_to_num().abs().max()
            self.is_random = bool(difference > 1e-4 * first.nan_to_num(0, 0, 0).abs().max())
            x, watch = torch.from_numpy(probe).requires_grad_(), _StraightThrough()
            try:
                with torch.enable_grad():
                    with watch:
                        output = self._run(x)
                    _pull_back(output, x, torch.ones_like(output))
            except RuntimeError as error:
                if self._channels_last:
                    raise
                self._no_gradient = cause_of(error)
            self.rounds = watch.met
        return tuple(first.shape[1:])

    def _transposes(self, x: Any) -> bool:
        return self.pictures and x.ndim == 4

    def _run(self, x: Tensor) -> Tensor:
        x = x.to(self._like, copy=True)  # The module may work in place.
        x = x.permute(0, 3, 1, 2) if self._transposes(x) else x
        output = logits_in(self.function(x if self._channels_last else x.contiguous()))
        return output.float()

    def forward(
        self, options: PassOptions, context: Any, output: Any, images: Any, seed: Any, digest: Any
    ) -> None:
        """Write the logits of `images` to `output`. The arrays are XLA's buffers."""
        with self._enter_callback(context, output, options.precision):
            logits, (rows, inputs) = torch.from_dlpack(output), self._select_rows(images)
            logits.zero_()
            if not len(inputs):
                return
            if options.keep_graph:
                _, result = self._record_graph(options.precision, inputs, _read_seed(seed))
            else:
                with torch.no_grad(), _seeded(self._like, _read_seed(seed)):
                    result = self._run(inputs)
            logits[rows] = result.detach().to(logits.device)

    def backward(
        self,
        precision: Precision,
        context: Any,
        output: Any,
        images: Any,
        seed: Any,
        cotangent: Any,
    ) -> None:
        """Write the gradient at `images` to `output`, from the last graph if that is theirs."""
        with self._enter_callback(context, output, precision):
            gradient, (rows, inputs) = torch.from_dlpack(output), self._select_rows(images)
            gradient.zero_()
            if not len(inputs):
                return
            words, graph = _read_seed(seed), self._last_graph
            if words.size or not (
                graph and graph[0] is precision and torch.equal(graph[1], inputs)
            ):
                leaf, logits = self._record_graph(precision, inputs, words)
            else:
                _, leaf, logits = graph
            self._last_graph = None  # A compiled module's backward pass overwrites its graph.
            gradient[rows] = _pull_back(logits, leaf, torch.from_dlpack(cotangent)[rows])

    @contextmanager
    def _enter_callback(self, context: Any, buffer: Any, precision: Precision) -> Iterator[None]:
        device_type, device_index = buffer.__dlpack_device__()
        stream = None
        if int(device_type) != DLPACK_CPU:
            stream = torch.cuda.ExternalStream(context.stream, device_index)
        with (
            torch.cuda.stream(stream) if stream else nullcontext(),
            torch.inference_mode(False),
            use_torch_precision(precision, self.device),
        ):
            yield

    def _select_rows(self, buffer: Any) -> tuple[Tensor | slice, Tensor]:
        """On a GPU a varying batch size would cost more, in tuning and compiling, than it saves."""
        images = torch.from_dlpack(buffer)
        if self.device.type == "cpu" and (is_empty := images.flatten(1)[:, 0].isnan()).any():
            return ~is_empty, images[~is_empty]
        return slice(None), images

    def _record_graph(
        self, precision: Precision, inputs: Tensor, seed: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        self._last_graph = None
        leaf = inputs.clone().requires_grad_()  # XLA may reuse its buffer.
        with (
            torch.enable_grad(),
            _seeded(self._like, seed),
            _disable_compilation() if self.straight_through else nullcontext(),
            _StraightThrough() if self.straight_through else nullcontext(),
        ):
            logits = self._run(leaf)
        self._last_graph = precision, leaf, logits
        return leaf, logits


class Normalised(nn.Module):
    """A model from the hub, as a module from (N, C, H, W) pixels in [0, 1] to logits."""

    def __init__(
        self, module: nn.Module, mean: Any, std: Any, framing: Framing, class_names: tuple[str, ...]
    ) -> None:
        super().__init__()
        self.module, self.framing, self.class_names = module, framing, class_names
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        normalised = (pixels.to(self.mean.device) - self.mean) / self.std
        return logits_in(self.module(normalised)).to(pixels.device)

    def preprocess(self, images: Any) -> Tensor:
        return torch.from_numpy(self.framing.preprocess(images)).permute(0, 3, 1, 2) / 255


def _read_seed(buffer: Any) -> np.ndarray:
    return torch.from_dlpack(buffer).cpu().numpy() if buffer.shape[0] else np.zeros(0, np.uint32)


def _pull_back(output: Tensor, leaf: Tensor, cotangent: Tensor) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(output, leaf, cotangent.to(output), materialize_grads=True)[0]


def _disable_compilation() -> AbstractContextManager[Any]:
    """Run a `torch.compile`d module eagerly, where its operations must be seen one by one."""
    is_in_use = "torch._dynamo" in sys.modules  # It takes seconds to import.
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


@contextmanager
def _seeded(like: Tensor, words: np.ndarray) -> Iterator[None]:
    """The user's own random numbers go on afterwards as if nothing had been drawn."""
    if not words.size:
        yield
        return
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        number = int.from_bytes(words.tobytes(), "little")
        generators = torch.cuda.default_generators[like.device.index :][:1] if like.is_cuda else ()
        for generator in (torch.default_generator, *generators):
            generator.manual_seed(number ^ number >> 32)
        yield


class _StraightThrough(TorchFunctionMode):
    """Rounding, and a cast to integers and back, get the gradient of the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.met, self._before_cast = False, list[tuple[Tensor, Tensor]]()

    def __torch_function__(
        self, function: Any, _: Any, inputs: Any = (), options: Any = None
    ) -> Any:
        name, x = getattr(function, "__name__", ""), inputs[0] if inputs else None
        if name.rstrip("_") not in ROUNDINGS + CASTS or not isinstance(x, Tensor):
            return function(*inputs, **(options or {}))
        if name.rstrip("_") in ROUNDINGS and x.requires_grad:
            self.met = True
            rounded = function(x.detach().clone(), *inputs[1:], **(options or {})) + (
                x - x.detach()
            )
            return x.copy_(rounded) if name.endswith("_") else rounded
        result = function(*inputs, **(options or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            for integers, source in self._before_cast:
                if integers is x:
                    self.met = True
                    return result + (source - source.detach()).to(result)
        elif x.requires_grad:
            self._before_cast.append((result, x))
        return result


def _call(callback: Callable[..., None], shape: tuple[int, ...], *inputs: Any) -> Array:
    output = jax.ShapeDtypeStruct(shape, jnp.float32)
    return buffer_callback(callback, output, vmap_method="sequential")(*inputs)


def _forward(bridge: TorchFunction, options: PassOptions, x: Array, seed: Array) -> Array:
    shape = (len(x), *bridge.output_shape(x.shape[1:]))
    if options.keep_graph and bridge._no_gradient:
        raise TypeError(bridge._no_gradient)
    return _call(partial(bridge.forward, options), shape, x, seed, bridge._digest)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(bridge: TorchFunction, precision: Precision, x: Array, seed: Array) -> Array:
    return _forward(bridge, PassOptions(precision, keep_graph=False), x, seed)


def _apply_with_graph(
    bridge: TorchFunction, precision: Precision, x: Array, seed: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _forward(bridge, PassOptions(precision, keep_graph=True), x, seed), (x, seed)


def _apply_backward(
    bridge: TorchFunction, precision: Precision, saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, None]:
    return _call(partial(bridge.backward, precision), saved[0].shape, *saved, cotangent), None


_apply.defvjp(_apply_with_graph, _apply_backward)
