"""In-place stepping: an env as fixed arrays and the stages that update them. Transforms and policies add to it."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data.tensor_specs import Composite, NonTensor, Stacked, TensorSpec
from torchrl.ops.lanes import Unsupported
from torchrl.ops.stepping import Stage


@dataclass
class Pipeline:
    """Every array is `[*batch_size, ...]`, and holds the latest step alone."""

    batch_size: torch.Size
    inputs: dict[NestedKey, Tensor]  # actions
    outputs: dict[NestedKey, Tensor]  # observations, reward and done flags
    stages: list[Stage]
    # Outputs that a step also reads, such as a step count. They are loaded from the data before stepping.
    carried: dict[NestedKey, Tensor] = field(default_factory=dict)

    @property
    def envs(self) -> int:
        return self.batch_size.numel()

    def output(self, key: NestedKey, reader: object) -> Tensor:
        """The array of an output that `reader` needs."""
        if key not in self.outputs:
            raise Unsupported(f"{type(reader).__name__} reads {key!r}, which is not among the env's tensors")
        return self.outputs[key]

    def new_output(self, key: NestedKey, dtype: torch.dtype, shape: tuple[int, ...] = (1,)) -> Tensor:
        """Adds an output, or replaces one for all later stages. `shape` leaves out the batch."""
        self.outputs[key] = torch.zeros((*self.batch_size, *shape), dtype=dtype)
        return self.outputs[key]

    def check_carried(self) -> None:
        for key, array in self.carried.items():
            if self.outputs.get(key) is not array:
                raise Unsupported(f"a later transform changes {key!r}, which an earlier one reads back")


def arrays_for(spec: Composite) -> dict[NestedKey, Tensor]:
    """A zeroed array for each leaf."""
    leaves: list[tuple[NestedKey, TensorSpec]] = spec.items(True, True)
    for key, leaf in leaves:
        if isinstance(leaf, NonTensor | Stacked) or leaf.device.type != "cpu":
            raise Unsupported(f"{key!r} is not a plain tensor on the CPU")
    return {key: leaf.zero() for key, leaf in leaves}
