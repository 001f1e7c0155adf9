"""Types that scripts import from `torchrl.data.utils`."""

import torch

__all__ = ["DEVICE_TYPING"]

DEVICE_TYPING = torch.device | str | int
