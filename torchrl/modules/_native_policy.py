"""Policies as a stage of the native rollout loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensordict.utils import NestedKey
from torch import Tensor

from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs import Composite
from torchrl.modules.tensordict_module.exploration import RandomPolicy
from torchrl.ops import stepping
from torchrl.ops.lanes import Guard, Unsupported


@dataclass
class BoundPolicy:
    """A policy that reads a pipeline's outputs and writes its inputs."""

    stage: stepping.Stage
    draw_noise: Callable[[int], Tensor | None]  # for that many steps
    outputs: dict[NestedKey, Tensor] = field(default_factory=dict)  # what it writes besides the action
    parameters: Sequence[Tensor] = ()


def bind_policy(policy: Callable | None, pipeline: Pipeline, action_specs: Composite, guard: Guard) -> BoundPolicy:
    """None stands for random actions."""
    if len(pipeline.inputs) != 1:
        raise Unsupported("the env has several actions")
    ((key, action),) = pipeline.inputs.items()
    if isinstance(policy, RandomPolicy):
        guard.stock(policy, RandomPolicy)
        own = policy.action_spec
        own = own if isinstance(own, Composite) else Composite({policy.action_key: own})
        if own.keys(True, True) != [key] or own[key] != action_specs[key]:
            raise Unsupported("the RandomPolicy's spec is not the env's")
        action_specs, policy = own, None
    if policy is None:
        spec = action_specs[key]
        return BoundPolicy(
            stepping.drawn_actions(action, pipeline.envs), lambda steps: spec.rand((steps,)).contiguous()
        )
    raise Unsupported(f"{type(policy).__name__} has no native form")
