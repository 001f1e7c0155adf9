"""Tensor maths without keys. This is the only package that touches the extension.

Every op has a torch reference, which serves other devices and dtypes, `torch.compile`, and installs with no compiler.
"""

from torchrl.ops._extension import native_info
from torchrl.ops.dense import mlp
from torchrl.ops.priorities import Priorities
from torchrl.ops.rows import RowTable
from torchrl.ops.scans import gae, reverse_scan, td_lambda
from torchrl.ops.trees import MinTree, SumTree

__all__ = ["MinTree", "Priorities", "RowTable", "SumTree", "gae", "mlp", "native_info", "reverse_scan", "td_lambda"]
