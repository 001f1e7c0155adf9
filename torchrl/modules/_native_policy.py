"""Policies as a stage of the native rollout loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict.utils import NestedKey
from torch import Tensor, nn

from torchrl.data._pipeline import Pipeline
from torchrl.data.tensor_specs import Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.modules._heads import Head, head_of
from torchrl.modules._structure import Chain, as_number, as_row, chain_of
from torchrl.modules.exploration_type import ExplorationType, exploration_type
from torchrl.modules.tensordict_module.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    RandomPolicy,
    is_exploring,
)
from torchrl.ops import heads, noise, stepping
from torchrl.ops.heads import Choice, Squash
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
        if own.keys(True, True) != [key] or _watched(own, key, guard) != action_specs[key]:
            raise Unsupported("the RandomPolicy's spec is not the env's")
        action_specs, policy = own, None
    if policy is None:
        return _random(_watched(action_specs, key, guard), action, pipeline.envs)
    if not isinstance(policy, nn.Module):
        raise Unsupported("the policy is a function, not a module")
    return _network(policy, pipeline, key, action, guard)


def _watched(specs: Composite, key: NestedKey, guard: Guard) -> Any:
    """A spec that the lane relies on: it may be replaced, or get a mask."""
    spec = specs[key]
    guard.probe(lambda: specs.get(key, None) is spec)
    if spec is not None:
        guard.attributes(spec)
    return spec


def _random(spec: Any, action: Tensor, envs: int) -> BoundPolicy:
    is_choice = type(spec) in (OneHot, Categorical) and spec.dtype is torch.int64 and 2 <= spec.n <= 1024
    if is_choice and spec.mask is None and action.numel() == envs * (spec.n if type(spec) is OneHot else 1):
        return BoundPolicy(stepping.random_choice(action, spec.n, envs), lambda steps: noise.uniform((steps, envs)))
    return BoundPolicy(stepping.drawn_actions(action, envs), lambda steps: spec.rand((steps,)).contiguous())


def _network(policy: nn.Module, pipeline: Pipeline, key: NestedKey, action: Tensor, guard: Guard) -> BoundPolicy:
    chain, batch_size = chain_of(policy, guard), pipeline.batch_size
    head, layers = head_of(chain, getattr, guard), chain.checked_layers(getattr, guard)
    inputs = [pipeline.output(name, policy) for name in chain.block.in_keys]
    if any(array.dtype is not torch.float32 or array.ndim != len(batch_size) + 1 for array in inputs):
        raise Unsupported("the policy's inputs are not float32 vectors")
    if sum(array.shape[-1] for array in inputs) != chain.block.linears[0].in_features:
        raise Unsupported("the policy's inputs do not fit its first layer")
    kernel = head.kernel
    if isinstance(kernel, Choice):
        dtype, shape = torch.int64, (*batch_size, kernel.inputs) if kernel.one_hot else batch_size
    else:
        dtype, shape = torch.float32, (*batch_size, kernel.dims)
    if (head.action_key, dtype, tuple(shape)) != (key, action.dtype, action.shape):
        raise Unsupported("the policy's action has another key, shape or dtype than the env's")

    taps = {
        name: (torch.zeros(*batch_size, width, dtype=torch.float32), layer)
        for name, (layer, width) in chain.taps.items()
        if name != key
    }
    outputs = {name: array for name, (array, _) in taps.items()}
    bound, draw_noise = _bound_head(chain, head, action, outputs, pipeline, guard)
    stage = heads.policy_stage(
        layers, chain.block.activations, inputs, list(taps.values()), bound, draw_noise is not None
    )
    return BoundPolicy(stage, draw_noise or (lambda steps: None), outputs, list(policy.parameters()))


def _bound_head(
    chain: Chain, head: Head, action: Tensor, outputs: dict[NestedKey, Tensor], pipeline: Pipeline, guard: Guard
) -> tuple[heads.PolicyHead, Callable[[int], Tensor] | None]:
    """Also adds what the head writes to `outputs`."""
    kernel, envs, score = head.kernel, pipeline.envs, None
    is_value = isinstance(kernel, Choice) and not kernel.logits
    if head.score_key is not None:
        score = outputs[head.score_key] = torch.zeros((*pipeline.batch_size, *[1] * is_value), dtype=torch.float32)
    explorer = _explorer(head, EGreedyModule if is_value else AdditiveGaussianModule, guard)
    if isinstance(kernel, Squash):
        perturbation = explorer and _perturbation(explorer, kernel.dims, guard)
        return heads.deterministic_head(kernel, envs, action, perturbation), explorer and _normal(envs, kernel.dims)
    if isinstance(kernel, Choice) and is_value:
        epsilon = explorer and _epsilon(explorer, kernel, guard)
        return heads.choice_head(kernel, envs, action, score, epsilon), explorer and _uniform(2, envs)

    mode = exploration_type() or head.default_interaction
    if explorer is not None or mode not in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC):
        raise Unsupported(f"a distribution is followed by more noise, or the exploration type is {mode.name}")
    is_random = mode is ExplorationType.RANDOM
    if isinstance(kernel, Choice):
        return heads.choice_head(kernel, envs, action, score, None), _uniform(envs) if is_random else None
    scale = outputs[chain.block.out_keys[1]] = torch.zeros_like(action)
    return heads.gaussian_head(kernel, envs, action, scale, score), _normal(envs, kernel.dims) if is_random else None


def _normal(*shape: int) -> Callable[[int], Tensor]:
    """Short draws reuse their memory: off-policy training makes one for every frame."""
    single = torch.zeros((1, *shape), dtype=torch.float32)
    return lambda steps: noise.fill_normal(single) if steps == 1 else noise.normal((steps, *shape))


def _uniform(*shape: int) -> Callable[[int], Tensor]:
    return lambda steps: noise.uniform((steps, *shape))


def _explorer(head: Head, kind: type, guard: Guard) -> Any:
    """The exploration module after the head, if there is one and it acts."""
    if not head.rest:
        return None
    explorer = head.rest[0]
    if len(head.rest) > 1 or not isinstance(explorer, kind):
        raise Unsupported(f"{type(head.rest[-1]).__name__} has no native form after this network")
    guard.stock(explorer, kind)
    if explorer.in_keys != [head.action_key]:  # type: ignore[attr-defined]
        raise Unsupported(f"{kind.__name__} reads a mask, or another action")
    if getattr(explorer, "safe", False) and not is_exploring():
        raise Unsupported(f"{kind.__name__} projects the action without exploring")
    return explorer if is_exploring() else None


def _epsilon(explorer: Any, kernel: Choice, guard: Guard) -> Tensor:
    spec = _watched(explorer.spec, explorer.action_key, guard)
    if (
        type(spec) is not (OneHot if kernel.one_hot else Categorical)
        or spec.n != kernel.inputs
        or spec.mask is not None
        or spec.n > 1024
    ):
        raise Unsupported("the EGreedyModule's spec is masked or huge, or does not fit the network")
    return as_number(explorer.eps, "epsilon", guard)


def _perturbation(explorer: Any, dims: int, guard: Guard) -> list[Tensor]:
    spec = _watched(explorer.spec, explorer.action_key, guard)
    bounds: tuple[Any, Any] = -math.inf, math.inf
    if spec is not None:
        if not (isinstance(spec, Bounded | Unbounded) and spec.dtype is torch.float32):
            raise Unsupported("the AdditiveGaussianModule's spec is not continuous float32")
        guard.stock(spec, Bounded if isinstance(spec, Bounded) else Unbounded)
    if isinstance(spec, Bounded):
        bounds = spec.low, spec.high
        guard.probe(lambda: spec.low is bounds[0] and spec.high is bounds[1])
    return [
        as_number(explorer.sigma, "sigma", guard),
        *(as_row(value, dims, guard) for value in (explorer.mean, explorer.std, *bounds)),
    ]
