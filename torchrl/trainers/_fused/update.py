"""Matches a Learner's loss and optimisers with a fused loss, and runs it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl.data._layout import as_path, entries, put
from torchrl.objectives import ClipPPOLoss, DDPGLoss, DQNLoss, SACLoss, TD3Loss
from torchrl.ops.lanes import Guard, Unsupported, fingerprint
from torchrl.ops.program import Program
from torchrl.trainers._fused.adam import FusedAdam, check_optimizer
from torchrl.trainers._fused.off_policy import FusedDDPG, FusedDQN, FusedSAC, FusedTD3
from torchrl.trainers._fused.on_policy import FusedPPO
from torchrl.trainers._fused.parts import Fields, FusedLoss

if TYPE_CHECKING:
    from torchrl.trainers.learner import OptimizerStep

_FUSED: dict[type, type[FusedLoss]] = {
    DQNLoss: FusedDQN,
    DDPGLoss: FusedDDPG,
    TD3Loss: FusedTD3,
    SACLoss: FusedSAC,
    ClipPPOLoss: FusedPPO,
}
_MAX_PROGRAMS = 4  # a full minibatch and a shorter last one, with room to spare


@dataclass
class _Recorded:
    program: Program
    positions: list[int]  # of the program's sources among the loss's keys
    priority: Tensor | None


class FusedUpdate:
    """Holds one program for each kind of batch: its shape, and the shapes and dtypes of the entries that matter."""

    def __init__(self, loss: Any, steps: Sequence[OptimizerStep], guard: Guard) -> None:
        kind = next((kind for kind in _FUSED if isinstance(loss, kind)), None)
        if kind is None:
            raise Unsupported(f"{type(loss).__name__} has no fused form")
        guard.stock(loss, kind)
        self._loss = _FUSED[kind](loss, guard)
        parameters = [parameter for _, pairs in self._loss.reach for parameter, _ in pairs]
        if len({parameter.data_ptr() for parameter in parameters}) != len(parameters):
            raise Unsupported("the networks share or tie parameters")
        for parameter in parameters:
            guard.trained(parameter, "a parameter")
        self._steps = {id(step): self._fused_step(step, guard) for step in steps}
        self._keys = list(dict.fromkeys(self._loss.keys))
        self._paths = [as_path(key) for key in self._keys]
        self._logged, self._priority_key = loss.logged_keys, getattr(loss.tensor_keys, "priority", None)
        self._recorded: dict[tuple, _Recorded | str] = {}
        self.obstacle: str | None = None  # what kept the latest batch from this lane

    def _fused_step(self, step: OptimizerStep, guard: Guard) -> tuple[FusedAdam, list[str]]:
        check_optimizer(step.optimizer, guard)
        known = sorted(term for terms, _ in self._loss.reach for term in terms)
        terms = known if step.terms is None else list(step.terms)
        if not set(terms) <= set(known) or len(set(terms)) != len(terms) or self._loss.loss.logged_keys is None:
            raise Unsupported(f"the terms {terms} are not among the fused ones, or all outputs are to be logged")
        held = set(map(id, step.parameters()))
        gradients: dict[int, Tensor] = {}
        for reaching, pairs in self._loss.reach:
            own = {id(parameter): gradient for parameter, gradient in pairs if id(parameter) in held}
            if own and reaching & set(terms):
                if not reaching <= set(terms):
                    raise Unsupported(f"an optimiser minimises only some of {sorted(reaching)}")
                gradients |= own
        if not gradients:
            raise Unsupported("an optimiser holds none of the parameters that its terms depend on")
        return FusedAdam(step.optimizer, gradients, guard), terms

    def _record(self, batch_size: torch.Size, values: list[Any]) -> _Recorded | str:
        try:
            if not batch_size or not batch_size.numel():
                raise Unsupported("the batch has no rows")
            with torch.inference_mode(False):
                program = Program(batch_size.numel())
                fields = Fields(program, batch_size, dict(zip(self._keys, values, strict=True)))
                if fields.has(self._loss.loss.loss_mask_key):
                    raise Unsupported("the batch has a padding mask")
                priority = self._loss.record(program, fields)
        except Unsupported as refusal:
            return str(refusal)
        return _Recorded(program, [self._keys.index(key) for key in fields.sources], priority)

    def bound(self, batch: TensorDictBase) -> Callable[[Sequence[OptimizerStep]], dict[str, float] | None] | None:
        """A function that makes the due steps on what `batch`'s tensors then hold. None if it needs the general lane.

        The function returns the figures; or None, with nothing changed, if a term is not finite.
        """
        values = _values(batch, self._paths)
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
        run = recorded.program.bound([values[position] for position in recorded.positions])
        self.obstacle = "the batch is not on the CPU, or carries gradients" if run is None else None
        self._priority = recorded.priority
        return None if run is None else functools.partial(self._update, run)

    def _update(self, run: Callable[..., dict[str, float]], due: Sequence[OptimizerStep]) -> dict[str, float] | None:
        steps = [self._steps[id(step)] for step in due]
        terms = [term for _, own in steps for term in own]
        self._loss.before_update()
        figures = run(terms)
        if not math.isfinite(sum([figures[term] for term in terms])):
            return None  # the general lane then says what is wrong, in the user's own terms
        for step, (adam, _) in zip(due, steps, strict=True):
            adam.step(step.max_grad_norm)
        return {name: value for name, value in figures.items() if name in terms or name in self._logged}

    def __call__(self, batch: TensorDictBase, due: Sequence[OptimizerStep]) -> dict[str, float] | None:
        """One update, which also writes the priorities to `batch`. None, with nothing changed, for the general lane."""
        update = self.bound(batch)
        figures = None if update is None else update(due)
        if figures is not None and self._priority is not None:
            put(batch, self._priority_key, self._priority.clone())
        return figures


def _values(batch: TensorDictBase, paths: list[tuple[str, ...]]) -> list[Any] | None:
    if type(batch) is not TensorDict:
        return None
    root, values = entries(batch), []
    for path in paths:
        value = root.get(path[0])
        if len(path) > 1 and value is not None:
            value = (
                entries(value).get(path[1]) if len(path) == 2 and type(value) is TensorDict else batch.get(path, None)
            )
        if not (value is None or isinstance(value, Tensor)):
            return None
        values.append(value)
    return values
