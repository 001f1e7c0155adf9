"""Specs: the shape, dtype, device and allowed values of the tensors that an env reads and writes."""

from torchrl._aliases import old_names
from torchrl.data.tensor_specs.base import NonTensor, TensorSpec
from torchrl.data.tensor_specs.boxes import BinaryBox, BoxList, CategoricalBox, ContinuousBox, DiscreteBox
from torchrl.data.tensor_specs.composite import Composite
from torchrl.data.tensor_specs.discrete import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot
from torchrl.data.tensor_specs.numeric import (
    Bounded,
    BoundedContinuous,
    BoundedDiscrete,
    Unbounded,
    UnboundedContinuous,
    UnboundedDiscrete,
)
from torchrl.data.tensor_specs.stacked import Stacked, StackedComposite

__all__ = [
    "Binary",
    "BinaryBox",
    "Bounded",
    "BoundedContinuous",
    "BoundedDiscrete",
    "BoxList",
    "Categorical",
    "CategoricalBox",
    "Composite",
    "ContinuousBox",
    "DiscreteBox",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "Stacked",
    "StackedComposite",
    "TensorSpec",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
]

__getattr__ = old_names(__name__)
