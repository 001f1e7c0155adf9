"""A storage on disk, which the system pages in and out."""

from __future__ import annotations

import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchrl.data.replay_buffers.storages.tensor import LazyTensorStorage

_SUFFIX = ".memmap"


class LazyMemmapStorage(LazyTensorStorage):
    """A `LazyTensorStorage` whose tensors are memory-mapped files.

    The files go in `scratch_dir`, and stay there; `existsok` lets them replace those of an earlier storage. Without
    `scratch_dir` they are nameless temporary files, which go away with the storage, however the process ends.
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike | None = None,
        device: Any = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
    ) -> None:
        if device not in (None, "auto") and torch.device(device).type != "cpu":
            raise ValueError(f"A memmap storage lives on the CPU, got device={device!r}. Move the samples instead.")
        super().__init__(max_size, device="cpu", ndim=ndim)
        self.scratch_dir = None if scratch_dir is None else Path(scratch_dir)
        self.existsok = existsok
        self._files: list[Path] = []

    def _initialise(self, batch: Any, shape: tuple[int, ...]) -> None:
        if self.scratch_dir is not None:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
            if not self.existsok and any(self.scratch_dir.glob(f"*{_SUFFIX}")):
                raise FileExistsError(
                    f"{self.scratch_dir} already holds a storage. Choose another scratch_dir, or pass existsok=True."
                )
        try:
            super()._initialise(batch, shape)
        except BaseException:
            while self._files:
                self._files.pop().unlink()
            raise

    def _open(self, name: Any) -> BinaryIO:
        if self.scratch_dir is None:
            return tempfile.TemporaryFile()
        # The number makes the name unique, and the rest is only a hint, so that any key is safe.
        hint = re.sub(r"[^A-Za-z0-9]+", "_", str(name)).strip("_")[:60]
        path = self.scratch_dir / f"{len(self._files)}-{hint}{_SUFFIX}"
        path.unlink(missing_ok=True)  # truncating instead would crash a storage that still maps the old file
        file = path.open("x+b")
        self._files.append(path)
        return file

    def _allocate(self, name: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        with self._open(name) as file:
            # Without the reservation, a full disk would be a bus error at some later write.
            if hasattr(os, "posix_fallocate"):
                try:
                    os.posix_fallocate(file.fileno(), 0, size)
                except OSError as error:
                    raise OSError(
                        error.errno, f"Cannot reserve {size:,} bytes for {name!r}: {error.strerror}"
                    ) from None
            return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=size)).view(dtype).view(shape)
