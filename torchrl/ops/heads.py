"""The distribution heads of the dense kernels, and an MLP with such a head as a stage of the rollout loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl.ops import _extension as ext
from torchrl.ops.dense import Architecture, Layers
from torchrl.ops.stepping import Stage


def floats(tensor: Tensor | None, count: int) -> int:
    return ext.address(tensor, torch.float32, count)


class Squash:
    """tanh, stretched to `bounds` (two float32 rows), and if `safe` kept strictly inside. With no bounds, nothing."""

    def __init__(self, dims: int, bounds: tuple[Tensor, Tensor] | None = None, safe: bool = False) -> None:
        self.dims = self.inputs = dims
        self.is_bounded = bounds is not None
        self._stretch = (None, None) if bounds is None else ((bounds[1] + bounds[0]) / 2, (bounds[1] - bounds[0]) / 2)
        edge = 1 - torch.finfo(torch.float32).resolution * safe
        self.native = ext.native.Squash(dims, *(floats(row, dims) for row in self._stretch), edge)


class Gaussian:
    """A diagonal Gaussian, then `squash`. Its deviation is `max(f(x), floor)`.

    x is `free_scale`, or else the second half of the network's output. f is exp, or with `softplus = (shift, offset)`,
    `softplus(x + shift) + offset`.
    """

    def __init__(
        self, squash: Squash, free_scale: Tensor | None, softplus: tuple[float, float] | None, floor: float
    ) -> None:
        self.squash, self.free_scale, self.dims = squash, free_scale, squash.dims
        self.inputs = self.dims * (2 if free_scale is None else 1)
        mapping = (softplus is not None, *(softplus or (0.0, 0.0)), floor)
        self.native = ext.native.Gaussian(squash.native, floats(free_scale, self.dims), *mapping)


@dataclass(frozen=True)
class Choice:
    """One of `inputs` choices, from their logits or else their values."""

    inputs: int
    logits: bool
    one_hot: bool


@dataclass(frozen=True)
class PolicyHead:
    """A head bound to the loop's arrays. It reads `inputs` features for each of `envs` envs."""

    native: Any
    inputs: int
    envs: int
    keeps_alive: tuple[Any, ...]


def gaussian_head(head: Gaussian, envs: int, action: Tensor, scale: Tensor, log_prob: Tensor | None) -> PolicyHead:
    """Its noise is standard normal `[envs, dims]`."""
    arrays = floats(action, envs * head.dims), floats(scale, envs * head.dims), floats(log_prob, envs)
    return PolicyHead(ext.native.GaussianHead(head.native, *arrays), head.inputs, envs, (head, action, scale, log_prob))


def deterministic_head(head: Squash, envs: int, action: Tensor, perturbation: Sequence[Tensor] | None) -> PolicyHead:
    """`perturbation` is sigma (one value), then mean, std, low and high (rows). Its noise is normal `[envs, dims]`."""
    sigma, *rows = perturbation or (None,) * 5
    arrays = floats(sigma, 1), *(floats(row, head.dims) for row in rows), floats(action, envs * head.dims)
    return PolicyHead(
        ext.native.DeterministicHead(head.native, *arrays), head.inputs, envs, (head, action, perturbation)
    )


def choice_head(head: Choice, envs: int, action: Tensor, score: Tensor | None, epsilon: Tensor | None) -> PolicyHead:
    """Its noise is uniform: `[envs]` with logits, and `[2, envs]` with `epsilon`."""
    arrays = (
        floats(epsilon, 1),
        ext.address(action, torch.int64, envs * (head.inputs if head.one_hot else 1)),
        floats(score, envs),
    )
    native = ext.native.ChoiceHead(ext.native.Choice(head.inputs), head.logits, head.one_hot, envs, *arrays)
    return PolicyHead(native, head.inputs, envs, (action, score, epsilon))


def policy_stage(
    layers: Layers,
    activations: Sequence[str],
    inputs: Sequence[Tensor],
    taps: Sequence[tuple[Tensor, int]],
    head: PolicyHead,
    has_noise: bool,
) -> Stage:
    """Each of `taps` is an array for the first features of a layer's output."""
    architecture, envs = Architecture.of(layers, activations), head.envs
    widths = [array.numel() // envs for array in inputs]
    fits = [sum(widths), head.inputs, None] == [architecture.widths[0], architecture.widths[-1], architecture.members]
    if not fits or any(array.numel() > envs * architecture.widths[layer + 1] for array, layer in taps):
        raise ValueError(
            f"An MLP of widths {architecture.widths} does not fit {widths} inputs and {head.inputs} outputs."
        )
    reads = [
        (floats(array, envs * width), sum(widths[:i]), width)
        for i, (array, width) in enumerate(zip(inputs, widths, strict=True))
    ]
    writes = [
        (floats(array, array.numel()), architecture.native.first_row(layer), array.numel() // envs)
        for array, layer in taps
    ]
    native = ext.native.Policy(
        architecture.native, architecture.addresses(layers), reads, writes, head.native, has_noise
    )
    return Stage(native, (tuple(layers), tuple(inputs), tuple(taps), head))
