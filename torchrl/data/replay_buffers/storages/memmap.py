"""A storage on disk, which the system pages in and out."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchrl.data.replay_buffers.storages.tensor import LazyTensorStorage

_FILE_NAME = "rows.memmap"


class LazyMemmapStorage(LazyTensorStorage):
    """A `LazyTensorStorage` whose rows lie in a memory-mapped file.

    The file goes in `scratch_dir`, and stays there; `existsok` lets it replace that of an earlier storage. Without
    `scratch_dir` it is a nameless temporary file, which goes away with the storage, however the process ends.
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

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets a nameless file of its own.
        return {**super().__getstate__(), "scratch_dir": None}

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        if self.scratch_dir is None:
            with tempfile.TemporaryFile() as file:
                return _mapped(file, size)
        self.scratch_dir.mkdir(parents=True, exist_ok=True)
        path = self.scratch_dir / _FILE_NAME
        if path.exists() and not self.existsok:
            raise FileExistsError(
                f"{self.scratch_dir} already holds a storage. Choose another scratch_dir, or pass existsok=True."
            )
        path.unlink(missing_ok=True)  # truncating instead would crash a storage that still maps the old file
        with path.open("x+b") as file:
            try:
                return _mapped(file, size)
            except BaseException:
                path.unlink()
                raise


def _mapped(file: BinaryIO, size: int) -> Tensor:
    # Without the reservation, a full disk would be a bus error at some later write.
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(error.errno, f"Cannot reserve {size:,} bytes for the storage: {error.strerror}") from None
    return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=size))
