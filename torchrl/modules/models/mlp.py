"""Fully connected networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from torchrl._checks import whole_number


def _per_layer(kwargs: dict | list[dict] | None, layer: int) -> dict:
    return kwargs[layer] if isinstance(kwargs, list | tuple) else kwargs or {}


class MLP(nn.Sequential):
    """Linear layers, each hidden one followed by dropout, a norm and the activation. Several inputs are joined.

    Args:
        in_features: None makes the first layer lazy.
        out_features: a size, or a shape that the output is given.
        depth, num_cells: the hidden widths, as a list or as `depth` times one width (by default 32).
        activation_kwargs, norm_kwargs, layer_kwargs: one dict for all layers, or a list.
        activate_last_layer: treat the last layer as a hidden one.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        activation_kwargs: dict | list[dict] | None = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: dict | list[dict] | None = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        layer_class: Callable[..., nn.Module] = nn.Linear,
        layer_kwargs: dict | list[dict] | None = None,
        activate_last_layer: bool = False,
        device: Any = None,
    ) -> None:
        if out_features is None:
            raise TypeError("MLP needs out_features.")
        if isinstance(num_cells, Integral) and depth is None:
            raise TypeError("With one number for num_cells, say with `depth` how many hidden layers there are.")
        if num_cells is None or isinstance(num_cells, int | Integral):
            num_cells = [32 if num_cells is None else int(num_cells)] * whole_number("depth", depth or 0, 0)
        elif depth not in (None, len(num_cells)):
            raise ValueError(f"depth is {depth}, but num_cells has {len(num_cells)} layers.")
        if in_features is None and layer_class is not nn.Linear:
            raise TypeError("A layer_class other than nn.Linear needs in_features.")
        out_shape = tuple(out_features) if isinstance(out_features, Sequence) else None
        widths = [whole_number("num_cells", width) for width in num_cells]
        widths.append(whole_number("out_features", out_features if out_shape is None else math.prod(out_shape)))

        layers: list[nn.Module] = []
        for layer, (inputs, outputs) in enumerate(zip([in_features, *widths], widths, strict=False)):
            is_last = layer == len(widths) - 1
            kwargs = {"bias": bias_last_layer or not is_last, "device": device, **_per_layer(layer_kwargs, layer)}
            layers.append(
                nn.LazyLinear(outputs, **kwargs) if inputs is None else layer_class(inputs, outputs, **kwargs)
            )
            if activate_last_layer or not is_last:
                layers += [nn.Dropout(dropout)] if dropout is not None else []
                layers += [norm_class(**_per_layer(norm_kwargs, layer)).to(device)] if norm_class is not None else []
                layers.append(activation_class(**_per_layer(activation_kwargs, layer)).to(device))
        super().__init__(*layers)
        self.in_features, self.out_features, self.num_cells = in_features, out_features, widths[:-1]
        self.depth, self._out_shape = len(widths) - 1, out_shape

    def forward(self, *inputs: Tensor) -> Tensor:
        out = super().forward(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))
        return out if self._out_shape is None else out.view(*out.shape[:-1], *self._out_shape)

    def __getitem__(self, index: Any) -> nn.Module:
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)


def _ddpg_mlp(defaults: dict[str, Any], overrides: dict[str, Any] | None, device: Any, last_bound: float | None) -> MLP:
    mlp = MLP(**{"activation_class": nn.ELU, **defaults, **(overrides or {})}, device=device)
    last = [layer for layer in mlp if isinstance(layer, nn.Linear)][-1]
    for parameter in last.parameters() if last_bound is not None else ():
        if not isinstance(parameter, nn.UninitializedParameter):
            nn.init.uniform_(parameter, -last_bound, last_bound)  # type: ignore[arg-type, operator]
    return mlp


class DdpgMlpActor(nn.Module):
    """The 400-300 actor of Lillicrap et al. (arXiv 1509.02971), whose first outputs are near 0."""

    def __init__(self, action_dim: int, mlp_net_kwargs: dict | None = None, device: Any = None) -> None:
        super().__init__()
        self.mlp = _ddpg_mlp({"out_features": action_dim, "num_cells": [400, 300]}, mlp_net_kwargs, device, 3e-3)

    def forward(self, observation: Tensor) -> Tensor:
        return self.mlp(observation)


class DdpgMlpQNet(nn.Module):
    """The 400-300 critic of Lillicrap et al., which takes the action at its second layer."""

    def __init__(
        self, mlp_net_kwargs_net1: dict | None = None, mlp_net_kwargs_net2: dict | None = None, device: Any = None
    ) -> None:
        super().__init__()
        self.mlp1 = _ddpg_mlp({"out_features": 400, "activate_last_layer": True}, mlp_net_kwargs_net1, device, None)
        self.mlp2 = _ddpg_mlp({"out_features": 1, "num_cells": [300]}, mlp_net_kwargs_net2, device, 3e-3)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mlp2(self.mlp1(observation), action)
