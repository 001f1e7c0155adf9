"""The container of a network's tensors inside a loss."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn


class Params(TensorDictParams):
    """Makes swaps of a whole loss's parameters reach `_parameters` and `_buffers`, which the loss reads.

    With the base class they are lost without an error. `torch.func.functional_call` follows the names as attributes,
    and gets a temporary copy. `TensorDict.to_module` replaces the TensorDict inside, and nothing else.
    """

    @classmethod
    def of(cls, tensors: dict[str, Tensor], batch_size: list[int]) -> Params:
        nested = TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()}, batch_size)
        return cls(nested, no_convert=True)

    def __setattr__(self, name: str, value: Any) -> None:
        is_swap = name == "_param_td" and vars(self).get(name, value) is not value
        super().__setattr__(name, value)
        if is_swap:
            self._reset_params()

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return _Branch(self, name) if isinstance(found, TensorDictParams) and name in self.keys() else found


class _Branch(nn.Module):
    """The tensors of `params` whose names start with `path`."""

    def __init__(self, params: Params, path: str) -> None:
        super().__init__()
        vars(self).update(_params=params, _path=path)

    def _place(self, name: str) -> tuple[dict[str, Any] | None, str]:
        path = f"{self._path}.{name}"
        return next((held for held in (self._params._parameters, self._params._buffers) if path in held), None), path

    def __getattr__(self, name: str) -> Any:
        held, path = self._place(name)
        if held is not None:
            return held[path]
        if tuple(path.split(".")) not in self._params.keys(True):
            raise AttributeError(f"There is no tensor {path!r}.")
        return _Branch(self._params, path)

    def __setattr__(self, name: str, value: Any) -> None:
        held, path = self._place(name)
        if held is None:
            raise AttributeError(f"There is no tensor {path!r}.")
        held[path] = value
