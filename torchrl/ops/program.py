"""A fused update as a list of kernel calls over memory that is allocated once.

Each method checks its tensors, and records a call with their addresses. A batch is kept as rows `[features, stride]`
(see csrc/dense/matrix.h), so slicing rows joins and splits features at no cost.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl.ops import _extension as ext
from torchrl.ops import noise
from torchrl.ops.dense import Architecture, Layers
from torchrl.ops.heads import Choice, Gaussian, Squash

LOADABLE_DTYPES = [torch.float32, torch.float64, torch.int64, torch.bool]  # in the order of the C++ enum
_MAX_FIGURES = 16
_requires_grad = operator.attrgetter("requires_grad")


@dataclass
class Pass:
    """One forward pass. `output` and `d_output` have a block of rows for each member."""

    architecture: Architecture
    layers: Layers
    input: Tensor
    values: Tensor
    deltas: Tensor

    @property
    def members(self) -> int:
        return self.architecture.members or 1

    @property
    def output(self) -> Tensor:
        return self.values[: self.members * self.architecture.widths[-1]]

    @property
    def d_output(self) -> Tensor:
        return self.deltas[: len(self.output)]


class Program:
    """For batches of `size` samples."""

    def __init__(self, size: int) -> None:
        self.size, self._batch = size, ext.native.Batch(size)
        self._sections: list[tuple[str | None, list[Any]]] = [(None, [])]
        self._draws: list[Tensor] = []
        self._keeps_alive: list[Any] = []
        self._dtypes: list[torch.dtype] = []
        self._shapes: list[torch.Size] = []
        self._copies: list[tuple[int, int, int, int]] = []
        self._programs: dict[tuple[str, ...], Any] = {}  # for each set of terms that are due
        self._workspaces: dict[tuple[int, Architecture], tuple[Tensor, Tensor]] = {}
        self._names: list[str] = []
        self._figures = torch.zeros(_MAX_FIGURES, dtype=torch.float64).numpy()

    def rows(self, count: int = 1) -> Tensor:
        return torch.zeros((count, self._batch.stride), dtype=torch.float32)

    def source(self, dtype: torch.dtype, shape: torch.Size) -> int:
        """Declares the next tensor that `bound` will be given, and returns its number."""
        self._dtypes.append(dtype)
        self._shapes.append(shape)
        return len(self._shapes) - 1

    def load(self, source: int, rows: Tensor) -> None:
        """Fills `rows` from a source at the start of each run."""
        dtype, width = self._dtypes[source], self._shapes[source].numel() // self.size
        self._copies.append((source, LOADABLE_DTYPES.index(dtype), width, self._at(rows, width)))

    def only_for(self, term: str) -> None:
        """The calls from here on are made only when `term` is due."""
        self._sections.append((term, []))

    def bound(self, tensors: list[Tensor]) -> Callable[[tuple[str, ...]], dict[str, float]] | None:
        """A function from the terms that are due to the figures that the loss heads write, which reads `tensors`.

        None if one is not plain CPU data as its source declared it, or needs a gradient.
        """
        addresses = ext.addresses(tensors, self._dtypes, self._shapes)
        if addresses is None and all(map(ext.is_plain, tensors)):
            tensors = [tensor.contiguous() for tensor in tensors]
            addresses = ext.addresses(tensors, self._dtypes, self._shapes)
        if addresses is None or any(map(_requires_grad, tensors)):
            return None
        ext.use_torch_threads()
        return functools.partial(self._run, addresses, tensors)

    def _run(self, addresses: list[int], keeps_alive: Any, due: tuple[str, ...]) -> dict[str, float]:
        if due not in self._programs:
            calls = [call for term, calls in self._sections if term is None or term in due for call in calls]
            self._programs[due] = ext.native.Program(self._batch, self._copies, calls)
        for drawn in self._draws:
            noise.fill_normal(drawn)
        self._programs[due].run(addresses)
        return dict(zip(self._names, self._figures.tolist(), strict=False))

    def _at(self, rows: Tensor | None, count: int = 1) -> int:
        self._keeps_alive.append(rows)
        return ext.address(rows, torch.float32, (count, self._batch.stride))

    def _values(self, values: Tensor | None, count: int = 1) -> int:
        self._keeps_alive.append(values)
        return ext.address(values, torch.float32, count)

    def _out(self, *names: str) -> int:
        if len(self._names) + len(names) > _MAX_FIGURES:
            raise ValueError(f"A program has room for {_MAX_FIGURES} figures.")
        self._names += names
        return self._figures[len(self._names) - len(names) :].ctypes.data

    def _call(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        self._sections[-1][1].append(kernel(self._batch, *arguments))

    def clear(self, *tensors: Tensor | None) -> None:
        for tensor in (tensor for tensor in tensors if tensor is not None):
            self._sections[-1][1].append(ext.native.clear(self._values(tensor, tensor.numel()), tensor.numel()))

    def copy(self, rows: Tensor) -> Tensor:
        """What `rows` hold at this point of a run."""
        kept = self.rows(len(rows))
        self._sections[-1][1].append(
            ext.native.copy(self._at(rows, len(rows)), rows.numel(), self._at(kept, len(rows)))
        )
        return kept

    def normal(self, dims: int) -> Tensor:
        """Rows of fresh standard normal noise, drawn as `[size, dims]` at the start of each run."""
        rows, drawn = self.rows(dims), torch.zeros((self.size, dims), dtype=torch.float32)
        self._draws.append(drawn)
        self._call(ext.native.to_rows, self._values(drawn, self.size * dims), dims, self._at(rows, dims))
        return rows

    # Networks

    def forward(self, layers: Layers, activations: Sequence[str], input: Tensor, network: object) -> Pass:
        """Overwrites the previous pass of the same `network`, which keeps an update small enough for the cache."""
        architecture = Architecture.of(layers, activations)
        key, rows = (id(network), architecture), architecture.native.rows
        if key not in self._workspaces:
            self._workspaces[key] = self.rows(rows), self.rows(rows)
        result = Pass(architecture, layers, input, *self._workspaces[key])
        self._call(architecture.native.forward, *self._network(result))
        return result

    def _network(self, forward: Pass) -> tuple[Any, ...]:
        self._keeps_alive.append(forward)
        architecture = forward.architecture
        return (
            architecture.addresses(forward.layers),
            self._at(forward.input, architecture.widths[0]),
            forward.values.data_ptr(),
        )

    def backward(self, forward: Pass, gradients: Layers) -> None:
        """Writes the gradients of the parameters."""
        self._keeps_alive.append(gradients)
        outputs = forward.deltas.data_ptr(), forward.architecture.addresses(gradients), 0, 0
        self._call(forward.architecture.native.backward, *self._network(forward), *outputs)

    def input_gradient(self, forward: Pass, count: int) -> Tensor:
        """The gradient of the last `count` inputs, for each member."""
        inputs, d_input = len(forward.input), self.rows(forward.members * count)
        if not 0 < count <= inputs:
            raise ValueError(f"The network has {inputs} inputs, not {count}.")
        outputs: tuple[Any, ...] = forward.deltas.data_ptr(), [], self._at(d_input, len(d_input)), inputs - count
        self._call(forward.architecture.native.backward, *self._network(forward), *outputs)
        return d_input

    # Distribution heads

    def _head(self, head: Squash | Gaussian | Choice, forward: Pass) -> tuple[Any, int, int]:
        """The native head, and the addresses of the network's output and of its gradient."""
        self._keeps_alive.append(head)
        native = ext.native.Choice(head.inputs) if isinstance(head, Choice) else head.native
        return native, self._at(forward.output, head.inputs), self._at(forward.d_output, head.inputs)

    def squash(self, head: Squash, forward: Pass, action: Tensor) -> None:
        native, output, _ = self._head(head, forward)
        self._call(native.forward, output, self._at(action, head.dims))

    def squash_backward(self, head: Squash, forward: Pass, d_action: Tensor) -> None:
        (native, output, d_output), members = self._head(head, forward), len(d_action) // head.dims
        self._call(native.backward, output, self._at(d_action, members * head.dims), members, d_output)

    def smooth(self, action: Tensor, deviation: float, noise_clip: float, low: Tensor, high: Tensor) -> None:
        dims = len(action)
        arrays = self._at(action, dims), dims, self._at(self.normal(dims), dims)
        self._call(
            ext.native.smooth_action, *arrays, deviation, noise_clip, self._values(low, dims), self._values(high, dims)
        )

    def sample(self, head: Gaussian, forward: Pass, action: Tensor) -> tuple[Tensor, Tensor]:
        """Writes `action`, and returns its log-probability and the noise."""
        (native, output, _), log_prob, drawn = self._head(head, forward), self.rows(), self.normal(head.dims)
        self._call(
            native.sample, output, self._at(drawn, head.dims), self._at(action, head.dims), self._at(log_prob), 0
        )
        return log_prob, drawn

    def sample_backward(
        self,
        head: Gaussian,
        forward: Pass,
        drawn: Tensor,
        d_action: Tensor | None,
        d_log_prob: Tensor,
        d_free_scale: Tensor | None,
    ) -> None:
        """Adds to `forward.d_output` and `d_free_scale`."""
        (native, output, d_output), members = (
            self._head(head, forward),
            0 if d_action is None else len(d_action) // head.dims,
        )
        given = self._at(drawn, head.dims), self._at(d_action, members * head.dims), members, self._at(d_log_prob)
        self._call(native.sample_backward, output, *given, d_output, self._free_scale(head, d_free_scale))

    def _free_scale(self, head: Gaussian, gradient: Tensor | None) -> int:
        if (head.free_scale is None) != (gradient is None):
            raise ValueError("A free scale needs a gradient, and nothing else takes one.")
        return self._values(gradient, head.dims)

    def score(self, head: Gaussian | Choice, forward: Pass, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `action` (for a choice, its index), and the entropy before any squashing."""
        (native, output, _), log_prob, entropy = self._head(head, forward), self.rows(), self.rows()
        self._call(
            native.score, output, self._at(action, getattr(head, "dims", 1)), self._at(log_prob), self._at(entropy)
        )
        return log_prob, entropy

    def score_backward(
        self,
        head: Gaussian | Choice,
        forward: Pass,
        action: Tensor,
        entropy: Tensor,
        d_log_prob: Tensor,
        d_entropy: Tensor | None,
        d_free_scale: Tensor | None,
    ) -> None:
        """Adds to `forward.d_output`, which must be clear, and to `d_free_scale`."""
        (native, output, d_output), given = self._head(head, forward), (self._at(d_log_prob), self._at(d_entropy))
        if isinstance(head, Choice):
            self._call(native.score_backward, output, self._at(action), self._at(entropy), *given, d_output)
        else:
            self._call(
                native.score_backward,
                output,
                self._at(action, head.dims),
                *given,
                d_output,
                self._free_scale(head, d_free_scale),
            )

    def best(self, values: Tensor, strictly_one_hot: bool = False) -> Tensor:
        """The index of the largest row; or of the only one that is not zero, where any other case spoils the loss."""
        index, choice = self.rows(), ext.native.Choice(len(values))
        self._call(choice.only if strictly_one_hot else choice.best, self._at(values, len(values)), self._at(index))
        return index

    def pick(self, values: Tensor, index: Tensor) -> Tensor:
        picked = self.rows()
        self._call(
            ext.native.Choice(len(values)).pick, self._at(values, len(values)), self._at(index), self._at(picked)
        )
        return picked

    def pick_backward(self, index: Tensor, d_picked: Tensor, d_values: Tensor) -> None:
        kernel = ext.native.Choice(len(d_values)).pick_backward
        self._call(kernel, self._at(index), self._at(d_picked), self._at(d_values, len(d_values)))

    # Loss heads: see csrc/losses/losses.h. Settings that may be scheduled are tensors, read at each run.

    def weights(self, given: Tensor | None, mean: bool) -> Tensor:
        weight = self.rows() if given is None else given
        if given is None:
            ext.native.normalise_weights(self._batch, self._at(weight), False, mean).make()
        else:
            self._call(ext.native.normalise_weights, self._at(weight), True, mean)
        return weight

    def _bonus(self, bonus: tuple[Tensor, Tensor] | None) -> tuple[int, int]:
        """SAC's log-alpha and a row of log-probabilities."""
        return (0, 0) if bonus is None else (self._values(bonus[0]), self._at(bonus[1]))

    def td_target(
        self,
        next_value: Tensor,
        reward: Tensor,
        terminated: Tensor,
        gamma: Tensor,
        steps: Tensor | None,
        bonus: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        target, members = self.rows(), len(next_value)
        step = self._at(reward), self._at(terminated), self._values(gamma), self._at(steps)
        self._call(
            ext.native.td_target, self._at(next_value, members), members, *self._bonus(bonus), *step, self._at(target)
        )
        return target

    def regression(
        self,
        term: str,
        prediction: Tensor,
        d_prediction: Tensor,
        target: Tensor,
        weight: Tensor,
        distance: str,
        *,
        coefficient: Tensor | None = None,
        clip: tuple[Tensor, Tensor] | None = None,
        square_error: bool = False,
    ) -> Tensor:
        """Returns each sample's largest error. `clip` is a row of old values, and the range."""
        error, members, (old, clip_range) = self.rows(), len(prediction), clip or (None, None)
        given = (
            self._at(prediction, members),
            members,
            self._at(target),
            self._at(weight),
            ext.native.Distance[distance],
        )
        settings = self._values(coefficient), self._at(old), self._values(clip_range)
        self._call(
            ext.native.regression,
            *given,
            *settings,
            self._at(d_prediction, members),
            self._at(error),
            square_error,
            self._out(term),
        )
        return error

    def maximise(self, term: str, critic: Pass, weight: Tensor, bonus: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Writes `critic.d_output`, and returns the gradient of the bonus's log-probabilities."""
        d_log_prob, members = self.rows(), critic.members
        given = self._at(critic.output, members), members, *self._bonus(bonus), self._at(weight)
        self._call(
            ext.native.maximise_value, *given, self._at(critic.d_output, members), self._at(d_log_prob), self._out(term)
        )
        return d_log_prob

    def temperature(
        self, bonus: tuple[Tensor, Tensor], target_entropy: Tensor, weight: Tensor, d_log_alpha: Tensor
    ) -> None:
        given = *self._bonus(bonus), self._values(target_entropy), self._at(weight)
        self._call(
            ext.native.temperature_loss, *given, self._values(d_log_alpha), self._out("loss_alpha", "alpha", "entropy")
        )

    def clipped_surrogate(
        self,
        log_prob: Tensor,
        old_log_prob: Tensor,
        advantage: Tensor,
        normalise: bool,
        epsilon: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """Returns the gradient of `log_prob`."""
        d_log_prob, out = self.rows(), self._out("loss_objective", "kl_approx", "clip_fraction")
        given = self._at(log_prob), self._at(old_log_prob), self._at(advantage), normalise, self._values(epsilon)
        self._call(ext.native.clipped_surrogate, *given, self._at(weight), self._at(d_log_prob), out)
        return d_log_prob

    def entropy_bonus(self, row: Tensor, sign: float, coefficient: Tensor, weight: Tensor) -> Tensor:
        """Returns the gradient of `row`."""
        d_row, out = self.rows(), self._out("loss_entropy", "entropy")
        self._call(
            ext.native.entropy_bonus,
            self._at(row),
            sign,
            self._values(coefficient),
            self._at(weight),
            self._at(d_row),
            out,
        )
        return d_row
