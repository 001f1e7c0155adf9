"""Matches a Learner's loss and optimisers with a fused loss, and runs it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torch import Tensor

from torchrl.objectives import ClipPPOLoss, DDPGLoss, DQNLoss, SACLoss, TD3Loss
from torchrl.objectives._fused.off_policy import FusedDDPG, FusedDQN, FusedSAC, FusedTD3
from torchrl.objectives._fused.on_policy import FusedPPO
from torchrl.objectives._fused.parts import FusedLoss
from torchrl.objectives._fused.programs import Figures, Programs
from torchrl.ops.lanes import Guard, Unsupported
from torchrl.trainers._fused.adam import FusedAdam, check_optimizer

if TYPE_CHECKING:
    from torchrl.trainers.learner import OptimizerStep

_FUSED: dict[type, type[FusedLoss]] = {
    DQNLoss: FusedDQN,
    DDPGLoss: FusedDDPG,
    TD3Loss: FusedTD3,
    SACLoss: FusedSAC,
    ClipPPOLoss: FusedPPO,
}


class FusedUpdate:
    """A fused loss, then each optimiser's step on its gradients."""

    def __init__(self, loss: Any, steps: Sequence[OptimizerStep], guard: Guard) -> None:
        kind = next((kind for kind in _FUSED if isinstance(loss, kind)), None)
        if kind is None:
            raise Unsupported(f"{type(loss).__name__} has no fused form")
        guard.stock(loss, kind)
        self._loss = _FUSED[kind](loss, guard)
        self._programs, self._logged = Programs(self._loss, guard), tuple(loss.logged_keys or ())
        self._steps = [(step, *self._fused_step(step, guard)) for step in steps]

    def _fused_step(self, step: OptimizerStep, guard: Guard) -> tuple[FusedAdam, tuple[str, ...]]:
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
        return FusedAdam(step.optimizer, gradients, guard), tuple(terms)

    @property
    def obstacle(self) -> str | None:
        """What kept the latest batch from this lane."""
        return self._programs.obstacle

    def bound(self, batch: TensorDictBase, marks: bool = False) -> Callable[[int], Figures | None] | None:
        """A function of an update's number, which makes it on what `batch`'s tensors then hold.

        That returns the figures; or None, with nothing changed, if a term is not finite. There is no such function if
        the batch needs the general lane.
        """
        run = self._programs.bound(batch)
        return None if run is None else functools.partial(self._update, run, marks)

    def _update(self, run: Callable[..., Figures], marks: bool, number: int) -> Figures | None:
        due = [entry for entry in self._steps if number % entry[0].every == 0]
        terms: tuple[str, ...] = ()
        for _, _, own in due:
            terms += own
        self._loss.before_update()
        figures = run(terms)
        if not math.isfinite(sum(map(figures.__getitem__, terms))):
            return None  # the general lane then says what is wrong, in the user's own terms
        for step, adam, _ in due:
            adam.step(step.max_grad_norm, marks)
        return {name: figures[name] for name in terms + self._logged if name in figures}

    def __call__(self, batch: TensorDictBase, number: int) -> Figures | None:
        """One update, which also writes the priorities to `batch`. None, with nothing changed, for the general lane."""
        update = self.bound(batch, marks=True)
        figures = None if update is None else update(number)
        if figures is not None:
            self._programs.write_priority(batch)
        return figures
