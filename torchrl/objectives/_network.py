"""Calls a module with a loss's parameters: its own, its target's, or those of each member of an ensemble."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from tensordict.utils import NestedKey
from torch import Tensor, nn

from torchrl.data._layout import as_keys, require, wrap
from torchrl.objectives._keys import raise_naming_inputs


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _as_params(tensors: dict[str, Tensor], batch_size: list[int]) -> TensorDictParams:
    nested = TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()}, batch_size)
    return TensorDictParams(nested, no_convert=True)


def _members(tensor: Tensor, count: int) -> list[Tensor]:
    """Further members get a parameter's values in another order, which keeps the scale of any initialisation."""
    if not isinstance(tensor, nn.Parameter):
        return [tensor] * count
    return [tensor, *(tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor) for _ in range(count - 1))]


class Network:
    """A module, with the parameters that a loss trains and their target copy.

    An ensemble has new parameters, stacked `[members, ...]`. Parameters in `shared` belong to another network: they
    are read from the module, and take no gradient from this one.
    """

    def __init__(
        self, modules: Sequence[nn.Module], members: int | None, has_target: bool, shared: Sequence[Tensor] = ()
    ) -> None:
        self.module, self.members = modules[0], members
        if not hasattr(self.module, "in_keys"):
            raise TypeError(
                f"A loss needs modules with in_keys: wrap {type(self.module).__name__} in a TensorDictModule."
            )
        own, *others = (_named_tensors(module) for module in modules)
        if (has_target or members is not None) and any(map(nn.parameter.is_lazy, own.values())):
            raise RuntimeError("The network has lazy parameters: call it on some data once before building the loss.")
        self._names = list(own)
        self._shared = {name for name, tensor in own.items() if any(tensor is other for other in shared)}
        self._slots = [
            (self.module.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in own)
        ]
        tensors, made = dict(own), {}
        with torch.no_grad():
            for name, tensor in own.items() if members is not None else ():
                if id(tensor) not in made:  # tied parameters stay tied
                    stacked = torch.stack([tensor, *(o[name] for o in others)] if others else _members(tensor, members))  # type: ignore[arg-type]
                    is_trained = isinstance(tensor, nn.Parameter) and name not in self._shared
                    made[id(tensor)] = nn.Parameter(stacked, tensor.requires_grad) if is_trained else stacked
                tensors[name] = made[id(tensor)]
        batch_size = [] if members is None else [members]
        self.params = _as_params(tensors, batch_size)
        copies = (tensor.detach().clone() for tensor in self.tensors())
        self.target_params = _as_params(dict(zip(own, copies, strict=True)), batch_size) if has_target else None

    @property
    def in_keys(self) -> list[NestedKey]:
        return as_keys(list(self.module.in_keys))  # type: ignore[arg-type]

    def tensors(self, target: bool = False) -> list[Tensor]:
        """The parameters and buffers, in a fixed order. Without a target copy, the target's are the trained ones."""
        is_copy = target and self.target_params is not None
        params: Any = self.target_params if is_copy else self.params
        trained, buffers = params._parameters, params._buffers
        tensors = [trained[name] if name in trained else buffers[name] for name in self._names]
        for position, name in enumerate(self._names) if self._shared and not is_copy else ():
            if name in self._shared:
                live = getattr(*self._slots[position]).detach()
                tensors[position] = live if self.members is None else live.expand(self.members, *live.shape)
        return tensors

    @contextmanager
    def _using(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        places = [
            (owner._parameters if leaf in owner._parameters else owner._buffers, leaf) for owner, leaf in self._slots
        ]
        before = [place[leaf] for place, leaf in places]
        try:
            for (place, leaf), tensor in zip(places, tensors, strict=True):
                place[leaf] = tensor  # type: ignore[assignment]
            yield
        finally:
            for (place, leaf), original in zip(places, before, strict=True):
                place[leaf] = original  # type: ignore[assignment]

    def _inputs(self, data: TensorDictBase, given: dict[NestedKey, Tensor] | None) -> TensorDictBase:
        """A new TensorDict for the module to write into."""
        keys = self.in_keys
        if all(type(key) is str for key in keys):
            values = {key: value for key in keys if (value := data.get(key, None)) is not None}
            inputs = wrap(values, data.batch_size, data.device, data.names if data._has_names() else None)
        else:
            inputs = data.select(*keys, strict=False).copy()
        return inputs.update(given) if given else inputs

    def _run(self, function: Any, inputs: TensorDictBase, tensors: Sequence[Tensor]) -> Any:
        try:
            with self._using(tensors):
                return function(inputs)
        except Exception as error:
            raise_naming_inputs(error, inputs, self.in_keys)

    def _chosen(self, target: bool, frozen: bool) -> list[Tensor]:
        tensors = self.tensors(target)
        return [tensor.detach() for tensor in tensors] if (frozen or target) and torch.is_grad_enabled() else tensors

    def __call__(
        self,
        data: TensorDictBase,
        key: NestedKey,
        given: dict[NestedKey, Tensor] | None = None,
        *,
        target: bool = False,
        frozen: bool = False,
    ) -> Tensor:
        """The output `key` for `data`, with the entries `given` replaced. An ensemble's is `[members, ...]`.

        The parameters get no gradient if `frozen` or `target`; the inputs still do.
        """
        tensors = self._chosen(target, frozen)
        each = [tensors] if self.members is None else zip(*(tensor.unbind(0) for tensor in tensors), strict=True)
        outputs = [require(self._run(self.module, self._inputs(data, given), own), key, "The loss") for own in each]
        return outputs[0] if self.members is None else torch.stack(outputs)

    def outputs(self, data: TensorDictBase, *, target: bool = False) -> TensorDictBase:
        """All that the module writes."""
        return self._run(self.module, self._inputs(data, None), self._chosen(target, False))

    def distribution(self, data: TensorDictBase, *, target: bool = False) -> Any:
        """The action distribution of a probabilistic actor."""
        if not hasattr(self.module, "get_dist"):
            raise TypeError(f"This loss needs a probabilistic actor, got {type(self.module).__name__}.")
        return self._run(self.module.get_dist, self._inputs(data, None), self._chosen(target, False))
