"""Small helpers that scripts import from `torchrl._utils`."""

from __future__ import annotations

import functools
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import Any, Self

import numpy as np
import torch
from pyvers import implement_for

__all__ = [
    "VERBOSE",
    "KeyDependentDefaultDict",
    "auto_unwrap_transformed_env",
    "compile_with_warmup",
    "get_available_device",
    "implement_for",
    "logger",
    "prod",
    "seed_generator",
    "set_auto_unwrap_transformed_env",
    "timeit",
]

VERBOSE = os.environ.get("VERBOSE", "0").lower() in ("1", "true", "yes")


class _ConsoleFallback(logging.StreamHandler):
    """Shows a message only when the application has set up no logging of its own, so none shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            self.stream = sys.stderr  # it may have been redirected since the import
            super().emit(record)


# Scripts report through this logger. No other logger is touched.
logger = logging.getLogger("torchrl")
logger.setLevel(logging.INFO)
logger.addHandler(_ConsoleFallback())


class timeit(ContextDecorator):
    """Times a block or a function under `name`, and keeps the mean, the total and the count of each name.

    With `sync`, waits for the GPU before reading the clock.
    """

    _totals: dict[str, tuple[float, int]] = {}
    _marks: dict[str, timeit] = {}
    _print_calls = 0

    def __init__(self, name: str, *, sync: bool = False) -> None:
        self.name = name
        self.sync = sync
        self._starts: list[float] = []

    def _now(self) -> float:
        if self.sync and torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> Self:
        """Starts the clock that `elapsed` reads."""
        self._starts.append(self._now())
        return self

    __enter__ = start

    def elapsed(self) -> float:
        """Seconds since `start`, or since the block was entered. Nothing is recorded."""
        if not self._starts:
            raise RuntimeError(f"The timer {self.name!r} is not running: call start() first.")
        return self._now() - self._starts[-1]

    def __exit__(self, *exc_info: object) -> None:
        total, count = timeit._totals.get(self.name, (0.0, 0))
        timeit._totals[self.name] = (total + self._now() - self._starts.pop(), count + 1)

    @classmethod
    def mark_start(cls, name: str) -> None:
        """Begins a timing that `mark_end` records, where a `with` block does not fit."""
        cls._marks[name] = cls(name).start()

    @classmethod
    def mark_end(cls, name: str) -> None:
        if name not in cls._marks:
            raise KeyError(f"mark_end({name!r}) needs a mark_start({name!r}) before it.")
        cls._marks.pop(name).__exit__()

    @classmethod
    def todict(cls, percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """Seconds for each name: the mean of a call, or the total."""
        return {
            f"{prefix}/{name}" if prefix else name: total / count if percall else total
            for name, (total, count) in cls._totals.items()
        }

    @classmethod
    def print(cls, prefix: str | None = None) -> str:
        """Logs one line for each name, and returns the text."""
        lead = f"{prefix} -- " if prefix else ""
        lines = [
            f"{lead}{name} took {1000 * total / count:.4f} msec (total = {total:.4f} sec, {count} calls)"
            for name, (total, count) in sorted(cls._totals.items())
        ]
        for line in lines:
            logger.info(line)
        return "\n".join(lines)

    @classmethod
    def printevery(cls, num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False) -> None:
        """Call once in each of `total_count` iterations, to print about `num_prints` times."""
        if timeit._print_calls % max(1, total_count // num_prints) == 0:
            cls.print(prefix)
            if erase:
                cls.erase()
        timeit._print_calls += 1

    @classmethod
    def erase(cls) -> None:
        """Forgets all timings."""
        cls._totals.clear()

    reset = erase


def get_available_device(return_str: bool = False) -> torch.device | str:
    """The first accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu") if accelerator is None else torch.device(accelerator.type, 0)
    return str(device) if return_str else device


def compile_with_warmup(model: Callable | None = None, *, warmup: int = 1, **compile_options: Any) -> Callable:
    """Like `torch.compile`, but the first `warmup` calls run eagerly, so that lazy state exists when it traces."""
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **compile_options)
    compiled = torch.compile(model, **compile_options)
    calls = 0

    @functools.wraps(model, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return (model if calls <= warmup else compiled)(*args, **kwargs)

    return call


def seed_generator(seed: int) -> int:
    """The seed that follows `seed`. Envs chain it, so that runs with neighbouring seeds share no env seed."""
    return int.from_bytes(np.random.default_rng(seed).bytes(8), "big") % (2**32 - 1)


def prod(sequence: Iterable[int]) -> int:
    """The product of the items."""
    return math.prod(sequence)


class KeyDependentDefaultDict(dict):
    """A dict that fills a missing key with `fun(key)`."""

    def __init__(self, fun: Callable[[Any], Any]) -> None:
        super().__init__()
        self.fun = fun

    def __missing__(self, key: Any) -> Any:
        self[key] = self.fun(key)
        return self[key]


class set_auto_unwrap_transformed_env(ContextDecorator):
    """Sets whether a `TransformedEnv` around another merges the two (the default). `.set()` makes it lasting."""

    _current = True

    def __init__(self, mode: bool) -> None:
        self.mode = mode
        self._previous: list[bool] = []

    def set(self) -> None:
        set_auto_unwrap_transformed_env._current = self.mode

    def __enter__(self) -> None:
        self._previous.append(auto_unwrap_transformed_env())
        self.set()

    def __exit__(self, *exc_info: object) -> None:
        set_auto_unwrap_transformed_env._current = self._previous.pop()


def auto_unwrap_transformed_env() -> bool:
    """The setting of `set_auto_unwrap_transformed_env`."""
    return set_auto_unwrap_transformed_env._current
