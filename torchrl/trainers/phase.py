"""One kind of learning inside a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase

from torchrl._checks import whole_number
from torchrl.trainers.learner import Learner
from torchrl.trainers.sources import Source


class Means:
    """The running mean of each named figure."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}

    def add(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            entry = self._sums.setdefault(name, [0.0, 0])
            entry[0] += value
            entry[1] += 1

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._sums.items()}


class Phase:
    """Each round, passes the collected batch through `prepare` to `source`, and trains `learner` on its minibatches.

    Training waits until more than `start` frames have been collected, and then happens at every `every`-th round.
    """

    def __init__(
        self,
        source: Source,
        learner: Learner,
        prepare: Callable[[TensorDictBase], TensorDictBase] | None = None,
        *,
        start: int = 0,
        every: int = 1,
    ) -> None:
        self.source, self.learner, self.prepare = source, learner, prepare
        self.start, self.every = whole_number("start", start, 0), whole_number("every", every)
        self._rounds, self._trained_until = 0, self.start

    def __call__(self, batch: TensorDictBase | None, frames: int) -> dict[str, float]:
        """One round. `frames` counts all so far, `batch` included. Returns the means of the learner's figures."""
        if batch is not None:
            self.source.add(batch if self.prepare is None else self.prepare(batch))
        self._rounds += 1
        if frames <= self._trained_until or self._rounds % self.every:
            return {}
        new_frames, self._trained_until = frames - self._trained_until, frames
        means = Means()
        for minibatch in self.source.minibatches(new_frames):
            means.add(self.learner.update(minibatch))
            self.source.feedback(minibatch)
        return means.result()

    def state_dict(self) -> dict[str, Any]:
        parts = {"source": self.source.state_dict(), "learner": self.learner.state_dict()}
        return {**parts, "rounds": self._rounds, "trained_until": self._trained_until}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self.learner.load_state_dict(state["learner"])
        self._rounds, self._trained_until = state["rounds"], state["trained_until"]
