"""Specs for choices: as indices, as one-hot vectors, and as bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchrl._checks import whole_number
from torchrl.data.tensor_specs.base import Shape, TensorSpec, as_size
from torchrl.data.tensor_specs.boxes import BinaryBox, BoxList, CategoricalBox
from torchrl.ops import noise


def _draw(n: int, shape: torch.Size, mask: Tensor | None, device: torch.device) -> Tensor:
    """Uniform indices below `n`, among those that `mask` (`[..., n]`) allows."""
    if mask is None:
        share = noise.uniform(shape, torch.float32 if n <= 2**10 else torch.float64, device)
        return (share * n).long().clamp_max_(n - 1)
    if not mask.any(-1).all():
        raise ValueError("The mask allows no choice at all.")
    allowed_so_far = mask.cumsum(-1)
    rank = (noise.uniform((*shape, 1), torch.float64, device) * allowed_so_far[..., -1:]).floor()
    return (allowed_so_far <= rank).sum(-1)


def _is_allowed(index: Tensor, mask: Tensor) -> Tensor:
    return mask.expand(*index.shape, -1).gather(-1, index.long()[..., None])[..., 0]


def _nearest_allowed(index: Tensor, n: int, mask: Tensor | None) -> Tensor:
    index = index.clamp(0, n - 1)
    return index if mask is None else index.where(_is_allowed(index, mask), _draw(n, index.shape, mask, index.device))


def _ending_in(shape: Shape, end: Shape, spec: object) -> torch.Size:
    end = as_size(end)
    full = end if shape is None else as_size(shape)
    if full[-len(end) :] != end:
        raise ValueError(f"The shape of this {type(spec).__name__} must end with {list(end)}, got {list(full)}.")
    return full


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class _Choices(TensorSpec):
    """One or more independent choices, with an optional mask of the allowed ones. Subclasses say how to store them."""

    mask: Tensor | None = None
    _sizes: list[int]

    @property
    def _choice_shape(self) -> torch.Size:
        return self._value_shape()[: self.ndim - self._event_ndim]

    def _indices(self, val: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _from_indices(self, indices: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _masks(self) -> Sequence[Tensor | None]:
        return [None] * len(self._sizes) if self.mask is None else self.mask.split(self._sizes, -1)

    def update_mask(self, mask: Tensor | None) -> None:
        """Sets which choices are allowed: 0 or 1 for each, along the last dimension. None allows all."""
        if mask is not None:
            shape = (*self._choice_shape, sum(self._sizes))
            if mask.dtype is not torch.bool and not ((mask == 0) | (mask == 1)).all():
                raise ValueError(f"A mask must hold only 0 and 1, got {mask}.")
            mask = mask.to(self.device, torch.bool)
            try:
                mask = mask.reshape(shape) if _squeezed(mask.shape) == _squeezed(shape) else mask.expand(shape)
            except RuntimeError:
                raise ValueError(f"Expected a mask of shape {list(shape)}, got {list(mask.shape)}.") from None
        self.mask = mask

    def cardinality(self) -> int:
        return math.prod(self._sizes)

    def enumerate(self, use_mask: bool = False) -> Tensor:
        options = [torch.arange(n, device=self.device) for n in self._sizes]
        if use_mask and self.mask is not None:
            rows = self.mask.reshape(-1, sum(self._sizes))
            if (rows != rows[0]).any():
                raise ValueError("Cannot list the allowed choices, since the mask differs across the batch.")
            options = [option[allowed] for option, allowed in zip(options, rows[0].split(self._sizes), strict=True)]
        shape = self._choice_shape
        grids = torch.meshgrid(options, indexing="ij")
        indices = [grid.reshape(-1, *[1] * len(shape)).expand(-1, *shape) for grid in grids]
        return self._from_indices(indices).to(self.dtype).contiguous()

    def rand(self, shape: Shape = None) -> Tensor:
        size = as_size(shape) + self._choice_shape
        drawn = [_draw(n, size, mask, self.device) for n, mask in zip(self._sizes, self._masks(), strict=True)]
        return self._from_indices(drawn).to(self.dtype)

    def _allows(self, val: Tensor) -> Tensor | bool:
        return torch.equal(val, self._projected(val, [None] * len(self._sizes))) and all(
            mask is None or _is_allowed(index, mask).all()
            for index, mask in zip(self._indices(val), self._masks(), strict=True)
        )

    def project(self, val: Tensor) -> Tensor:
        return self._projected(val, self._masks())

    def _projected(self, val: Tensor, masks: Sequence[Tensor | None]) -> Tensor:
        parts = zip(self._indices(val), self._sizes, masks, strict=True)
        return self._from_indices([_nearest_allowed(*part) for part in parts]).to(self.dtype)

    def to_one_hot_spec(self) -> _Choices:
        """The same choices as one-hot vectors."""
        return self

    def to_categorical_spec(self) -> _Choices:
        """The same choices as indices."""
        return self

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """`val` as a value of `to_one_hot_spec()`. With `safe`, it must be in the spec."""
        return self._converted(val, self.to_one_hot_spec(), safe)

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """`val` as a value of `to_categorical_spec()`. With `safe`, it must be in the spec."""
        return self._converted(val, self.to_categorical_spec(), safe)

    def _converted(self, val: Tensor, target: _Choices, safe: bool | None) -> Tensor:
        if safe:
            self.assert_is_in(val)
        return val if target is self else target._from_indices(self._indices(val)).to(target.dtype)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        spec = super()._map_tensors(function)
        spec.mask = None if self.mask is None else function(self.mask)
        return spec


def _rounded(val: Tensor) -> Tensor:
    return (val.round() if val.is_floating_point() else val).long()


class Categorical(_Choices):
    """An index below `n`."""

    def __init__(
        self, n: int, shape: Shape = None, device: Any = None, dtype: Any = torch.int64, mask: Tensor | None = None
    ) -> None:
        self._sizes = [whole_number("n", n)]
        super().__init__(shape, CategoricalBox(self._sizes[0]), device, dtype or torch.int64, "discrete")
        self.update_mask(mask)

    @property
    def n(self) -> int:
        return self.space.n

    def _indices(self, val: Tensor) -> Sequence[Tensor]:
        return [_rounded(val)]

    def _from_indices(self, indices: Sequence[Tensor]) -> Tensor:
        return indices[0]

    def to_one_hot_spec(self) -> OneHot:
        return OneHot(self.n, (*self.shape, self.n), self.device, mask=self.mask)


class MultiCategorical(_Choices):
    """Several indices, each below its entry of `nvec`, whose shape the spec's own ends with."""

    def __init__(
        self, nvec: Any, shape: Shape = None, device: Any = None, dtype: Any = torch.int64, mask: Tensor | None = None
    ) -> None:
        sizes = np.atleast_1d(nvec.tolist() if isinstance(nvec, Tensor) else nvec)
        shape = sizes.shape if shape is None else shape
        while sizes.ndim > 1 and (sizes == sizes[0]).all():  # a dimension that only repeats is a batch
            sizes = sizes[0]
        self._sizes = [whole_number("each entry of nvec", n) for n in sizes.ravel().tolist()]
        self._event_ndim, self._event_shape = sizes.ndim, sizes.shape
        space = BoxList(map(CategoricalBox, self._sizes))
        super().__init__(_ending_in(shape, sizes.shape, self), space, device, dtype or torch.int64, "discrete")
        self.update_mask(mask)

    @property
    def nvec(self) -> Tensor:
        return torch.tensor(self._sizes, device=self.device).view(self._event_shape).expand(self._value_shape())

    def _indices(self, val: Tensor) -> Sequence[Tensor]:
        return _rounded(val).flatten(-self._event_ndim).unbind(-1)

    def _from_indices(self, indices: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(indices), -1).unflatten(-1, self._event_shape)

    def to_one_hot_spec(self) -> MultiOneHot:
        return MultiOneHot(self._sizes, (*self._choice_shape, sum(self._sizes)), self.device, mask=self.mask)


class OneHot(_Choices):
    """One of `n` choices, as a one-hot vector along the last dimension."""

    _event_ndim = 1

    def __init__(
        self, n: int, shape: Shape = None, device: Any = None, dtype: Any = torch.bool, mask: Tensor | None = None
    ) -> None:
        self._sizes = [n := whole_number("n", n)]
        super().__init__(_ending_in(shape, n, self), CategoricalBox(n), device, dtype or torch.bool, "discrete")
        self.update_mask(mask)

    @property
    def n(self) -> int:
        return sum(self._sizes)

    def _indices(self, val: Tensor) -> Sequence[Tensor]:
        return [part.argmax(-1) for part in (val.byte() if val.dtype is torch.bool else val).split(self._sizes, -1)]

    def _from_indices(self, indices: Sequence[Tensor]) -> Tensor:
        parts = [one_hot(index, n) for index, n in zip(indices, self._sizes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def encode(self, val: Any, *, ignore_device: bool = False) -> Tensor:
        """Indices as one-hot vectors."""
        spec = self.to_categorical_spec()
        index = torch.as_tensor(val if isinstance(val, Tensor) else np.array(val))
        indices = spec._indices(index)
        if len(indices) != len(self._sizes) or any(
            ((i < 0) | (i >= n)).any() for i, n in zip(indices, self._sizes, strict=True)
        ):
            raise ValueError(f"Expected indices from 0 to below {self._sizes}, got {val}.")
        return self._from_indices(indices).to(device=None if ignore_device else self.device, dtype=self.dtype)

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        """One-hot vectors as indices."""
        return self.to_categorical(val, safe).numpy(force=True)

    def to_categorical_spec(self) -> _Choices:
        return Categorical(self.n, self._choice_shape, self.device, mask=self.mask)


class MultiOneHot(OneHot):
    """Several one-hot vectors, of the sizes `nvec`, end to end along the last dimension."""

    def __init__(
        self, nvec: Any, shape: Shape = None, device: Any = None, dtype: Any = torch.bool, mask: Tensor | None = None
    ) -> None:
        self.nvec = [whole_number("each entry of nvec", n) for n in np.asarray(nvec).tolist()]
        super().__init__(sum(self.nvec), shape, device, dtype, mask)
        self._sizes, self.space = self.nvec, BoxList(map(CategoricalBox, self.nvec))

    def to_categorical_spec(self) -> _Choices:
        return MultiCategorical(self.nvec, (*self._choice_shape, len(self.nvec)), self.device, mask=self.mask)


class Binary(TensorSpec):
    """`n` independent bits along the last dimension."""

    def __init__(self, n: int | None = None, shape: Shape = None, device: Any = None, dtype: Any = torch.int8) -> None:
        if n is None and shape is None:
            raise TypeError("Binary needs n or a shape.")
        size = as_size(shape) if n is None else _ending_in(shape, whole_number("n", n), self)
        super().__init__(size, BinaryBox(size[-1] if size else 1), device, dtype or torch.int8, "discrete")

    @property
    def n(self) -> int:
        return self.shape[-1] if self.shape else 1

    def cardinality(self) -> int:
        return 2**self.n

    def enumerate(self, use_mask: bool = False) -> Tensor:
        bits = MultiCategorical([2] * self.n, self.shape or None, self.device, self.dtype).enumerate()
        return bits.reshape(-1, *self.shape)

    def _take(self, positions: Tensor, ndim: int) -> Self:
        spec = super()._take(positions, ndim)
        spec.space = BinaryBox(spec.n)
        return spec

    def rand(self, shape: Shape = None) -> Tensor:
        return _draw(2, self._value_shape(shape), None, self.device).to(self.dtype)

    def _allows(self, val: Tensor) -> Tensor:
        return ((val == 0) | (val == 1)).all()

    def project(self, val: Tensor) -> Tensor:
        return (val > 0.5).to(self.dtype)
