"""An MLP, or an ensemble of them, as one autograd node on the dense kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchrl._checks import one_of
from torchrl.ops import _extension as ext

# In the order of the C++ enum.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "silu": functional.silu,
}

Layers = Sequence[Tensor | None]  # a weight and a bias (or None) for each layer


class Architecture:
    """The sizes and activations of an MLP. `members` is None unless the parameters are stacked `[members, ...]`."""

    def __init__(self, shapes: Sequence[torch.Size | None], activations: Sequence[str]) -> None:
        weights = [shape for shape in shapes[::2] if shape is not None and len(shape) in (2, 3) and shape.numel()]
        if not weights or len(shapes) != 2 * len(weights) or len(weights) != len(activations):
            raise ValueError("An MLP needs a non-empty weight, a bias (or None) and an activation for each layer.")
        leading = tuple(weights[0][:-2])
        self.members, self.activations = leading[0] if leading else None, tuple(activations)
        self.widths = [weights[0][-1], *(shape[-2] for shape in weights)]
        self.shapes: list[tuple[int, ...]] = []
        for inputs, outputs in zip(self.widths, self.widths[1:], strict=False):
            self.shapes += (*leading, outputs, inputs), (*leading, outputs)
        if any(shape not in (None, expected) for shape, expected in zip(shapes, self.shapes, strict=True)):
            raise ValueError(f"Expected layers of shapes {self.shapes}, got {[s and tuple(s) for s in shapes]}.")
        self._codes = [list(ACTIVATIONS).index(one_of("activation", name, ACTIVATIONS)) for name in activations]

    @staticmethod
    def of(layers: Layers, activations: Sequence[str]) -> Architecture:
        return _architecture(tuple([None if tensor is None else tensor.shape for tensor in layers]), tuple(activations))

    @functools.cached_property
    def native(self) -> Any:
        return ext.native.Mlp(self.widths, self._codes, self.members or 1)

    def addresses(self, layers: Layers) -> list[int]:
        return [ext.address(tensor, torch.float32, shape) for tensor, shape in zip(layers, self.shapes, strict=True)]


_architecture = functools.lru_cache(maxsize=256)(Architecture)


def mlp(x: Tensor, layers: Layers, activations: Sequence[str]) -> Tensor:
    """Applies `activation(x @ weight.T + bias)` for each layer, where `layers` is `[weight, bias, weight, bias, ...]`.

    An activation is "none", "relu", "tanh", "elu" or "silu". With parameters stacked `[members, ...]`, every member
    reads `x` and the result is `[members, ..., out]`.
    """
    if not ext.available() or torch.is_autocast_enabled("cpu") or not ext.is_plain(x) or not x.numel():
        return mlp_reference(x, layers, activations)
    architecture = Architecture.of(layers, activations)
    if x.shape[-1:] != (architecture.widths[0],):
        raise ValueError(f"The MLP takes {architecture.widths[0]} features, got an input of shape {list(x.shape)}.")
    try:
        x = x.contiguous()
        addresses = architecture.addresses(layers), ext.address(x, torch.float32, x.shape)
    except ValueError:
        return mlp_reference(x, layers, activations)
    if torch.is_grad_enabled():
        return _Mlp.apply(architecture, addresses, x, *layers)
    output = _new_output(architecture, x)
    ext.use_torch_threads()
    architecture.native.infer(x.numel() // x.shape[-1], *addresses, output.data_ptr())
    return output


def mlp_reference(x: Tensor, layers: Layers, activations: Sequence[str]) -> Tensor:
    leading, members = x.shape[:-1], layers[0].shape[:-2]  # type: ignore[union-attr]
    x = x.reshape(-1, x.shape[-1])
    for weight, bias, activation in zip(layers[::2], layers[1::2], activations, strict=True):
        x = x @ weight.mT  # type: ignore[union-attr]
        x = ACTIVATIONS[activation](x if bias is None else x + bias.unsqueeze(-2))
    return x.reshape(*members, *leading, x.shape[-1])


def _new_output(architecture: Architecture, x: Tensor) -> Tensor:
    members = () if architecture.members is None else (architecture.members,)
    return x.new_empty((*members, *x.shape[:-1], architecture.widths[-1]))


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, architecture: Architecture, addresses: Any, x: Tensor, *layers: Tensor | None) -> Tensor:
        inputs, native = architecture.widths[0], architecture.native
        batch, output = ext.native.Batch(x.numel() // inputs), _new_output(architecture, x)
        workspace = x.new_empty((inputs + native.rows) * batch.stride)
        ext.use_torch_threads()
        native.forward_tensors(batch, *addresses, workspace.data_ptr(), output.data_ptr())
        ctx.architecture, ctx.output_shape, ctx.input_shape = architecture, output.shape, x.shape
        ctx.save_for_backward(workspace, x, *layers)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (workspace, x, *layers), architecture, needed = ctx.saved_tensors, ctx.architecture, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or not (ext.available() and ext.is_plain(d_output)):
            return None, None, *_backward_reference(d_output, [x, *layers], needed, architecture.activations)
        inputs, native = architecture.widths[0], architecture.native
        batch = ext.native.Batch(ctx.input_shape.numel() // inputs)
        scratch = torch.empty((native.rows + inputs * (architecture.members or 1)) * batch.stride, dtype=torch.float32)
        d_input, d_output = torch.empty_like(x) if needed[0] else None, d_output.contiguous()
        gradients = [None if p is None else torch.empty_like(p) for p in layers] if any(needed[1:]) else []
        ext.use_torch_threads()
        native.backward_tensors(
            batch,
            architecture.addresses(layers),
            ext.address(workspace, torch.float32, (inputs + native.rows) * batch.stride),
            ext.address(d_output, torch.float32, ctx.output_shape),
            ext.address(scratch, torch.float32, scratch.shape),
            [0 if gradient is None else gradient.data_ptr() for gradient in gradients],
            ext.address(d_input, torch.float32, ctx.input_shape),
        )
        return None, None, d_input, *(gradients or [None] * len(layers))


def _backward_reference(d_output: Tensor, given: list[Any], needed: Sequence[bool], activations: Any) -> list[Any]:
    """The same gradients from torch ops, which can be differentiated again and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor that is given twice, or that `x` depends on, gets each use's own share only.
        given = [None if tensor is None else tensor.view_as(tensor) for tensor in given]
        output = mlp_reference(given[0], given[1:], activations)
    wanted = [tensor for tensor, is_needed in zip(given, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(output, wanted, d_output, create_graph=differentiable))
    return [next(found) if is_needed else None for is_needed in needed]
