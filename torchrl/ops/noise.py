"""The one source of policy and loss noise: torch's generator.

Both the general lane and the fast lanes draw here, so one seed governs a run, and a test can feed both the same noise.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def normal(shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Tensor:
    """Standard normal noise."""
    return torch.randn(shape, dtype=dtype, device=device)


def fill_normal(out: Tensor) -> Tensor:
    """What `normal` would give, in place."""
    return out.normal_()


def uniform(shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Tensor:
    """Noise in [0, 1)."""
    return torch.rand(shape, dtype=dtype, device=device)
