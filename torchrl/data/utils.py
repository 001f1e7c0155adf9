"""What scripts import from `torchrl.data.utils`."""

from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

__all__ = ["DEVICE_TYPING", "CloudpickleWrapper"]

DEVICE_TYPING = torch.device | str | int


class CloudpickleWrapper:
    """A function, with keywords bound to it, that can be pickled even if it is a lambda or a closure."""

    def __init__(self, fn: Callable[..., Any], **kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"CloudpickleWrapper needs a callable, got {type(fn).__name__}.")
        self.fn, self.kwargs = fn, kwargs

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps((self.fn, self.kwargs))

    def __setstate__(self, state: bytes) -> None:
        self.fn, self.kwargs = cloudpickle.loads(state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **(self.kwargs | kwargs))
