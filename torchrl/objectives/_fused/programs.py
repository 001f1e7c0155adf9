"""Records a fused loss once for each kind of batch, and binds the recording to a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl.data._layout import as_path, entries, put
from torchrl.objectives._fused.parts import Fields, FusedLoss
from torchrl.ops.lanes import Guard, Unsupported, fingerprint
from torchrl.ops.program import Program

_MAX_PROGRAMS = 4  # a full minibatch and a shorter last one, with room to spare

Figures = dict[str, float]


@dataclass
class _Recorded:
    program: Program
    positions: list[int]  # of the program's sources among the loss's keys
    priority: Tensor | None
    reported: dict[str, Tensor]


class Programs:
    """One program for each kind of batch: its shape, and the shapes and dtypes of the entries that matter.

    With `reports`, the programs also keep the loss's outputs for each row, which `Learner` has no use for.
    """

    latest: _Recorded

    def __init__(self, fused: FusedLoss, guard: Guard, reports: bool = False) -> None:
        parameters = [parameter for _, pairs in fused.reach for parameter, _ in pairs]
        if len({parameter.data_ptr() for parameter in parameters}) != len(parameters):
            raise Unsupported("the networks share or tie parameters")
        for parameter in parameters:
            guard.trained(parameter, "a parameter")
        self._fused, self._reports, self._keys = fused, reports, list(dict.fromkeys(fused.keys))
        self._paths = [as_path(key) for key in self._keys]
        self._recorded: dict[tuple, _Recorded | str] = {}
        self.obstacle: str | None = None  # what kept the latest batch from this lane

    def _record(self, batch_size: torch.Size, values: list[Any]) -> _Recorded | str:
        try:
            if not batch_size or not batch_size.numel():
                raise Unsupported("the batch has no rows")
            with torch.inference_mode(False):
                program = Program(batch_size.numel())
                fields = Fields(program, batch_size, dict(zip(self._keys, values, strict=True)), self._reports)
                if fields.has(self._fused.loss.loss_mask_key):
                    raise Unsupported("the batch has a padding mask")
                priority = self._fused.record(program, fields)
        except Unsupported as refusal:
            return str(refusal)
        return _Recorded(program, [self._keys.index(key) for key in fields.sources], priority, fields.reported)

    def bound(self, batch: TensorDictBase) -> Callable[[tuple[str, ...]], Figures] | None:
        """A function that works out the given terms and their gradients, from what `batch`'s tensors then hold.

        None if the batch needs the general lane.
        """
        values = self.values(batch)
        if values is None:
            self.obstacle = "the batch is not a plain TensorDict of tensors"
            return None
        kind = (batch.batch_size, fingerprint(values))
        recorded = self._recorded.get(kind)
        if recorded is None:
            if len(self._recorded) == _MAX_PROGRAMS:
                del self._recorded[next(iter(self._recorded))]
            recorded = self._recorded[kind] = self._record(batch.batch_size, values)
        if isinstance(recorded, str):
            self.obstacle = recorded
            return None
        run, self.latest = recorded.program.bound([values[position] for position in recorded.positions]), recorded
        self.obstacle = "the batch is not on the CPU, or carries gradients" if run is None else None
        return run

    def write_priority(self, batch: TensorDictBase) -> None:
        if self.latest.priority is not None:
            put(batch, self._fused.loss.tensor_keys.priority, self.latest.priority.clone())

    def batch_of(self, values: list[Any], batch_size: torch.Size) -> TensorDict:
        """The inverse of `values`."""
        pairs = zip(self._keys, values, strict=True)
        return TensorDict({key: value for key, value in pairs if value is not None}, batch_size)

    def values(self, batch: TensorDictBase) -> list[Any] | None:
        """The tensor, or None, under each key that the loss may read."""
        if type(batch) is not TensorDict:
            return None
        root, values = entries(batch), []
        for path in self._paths:
            value = root.get(path[0])
            if len(path) > 1 and value is not None:
                is_shallow = len(path) == 2 and type(value) is TensorDict
                value = entries(value).get(path[1]) if is_shallow else batch.get(path, None)
            if not (value is None or isinstance(value, Tensor)):
                return None
            values.append(value)
        return values
