"""What a run leaves behind and shows: its folder, and its progress."""

from torchrl.record.progress import ProgressDisplay
from torchrl.record.run_folder import RunFolder

__all__ = ["ProgressDisplay", "RunFolder"]
