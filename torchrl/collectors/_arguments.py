"""Checks a collector's arguments, and turns them into an env and a policy."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchrl._checks import suggestion
from torchrl.data._layout import as_path
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

# Keywords of the published collector that we lack, each with the value that asks for nothing.
_UNSUPPORTED = {"reset_when_done": True, "extend_buffer": True, "track_policy_version": False, "compact_obs": False}
_UNSUPPORTED_UNLESS_NONE = (
    *("num_collectors", "sync", "backend", "backend_options", "interruptor", "worker_idx", "weight_updater"),
    *("weight_sync_schemes", "weight_recv_schemes", "trajs_per_batch", "trajs_per_write", "replay_write_mode"),
    *("traj_format", "auto_register_policy_transforms", "update_at_each_batch", "update_after_each_batch"),
)


def refuse_keywords(keywords: Mapping[str, Any], known: Iterable[str]) -> None:
    for name, value in keywords.items():
        if name not in _UNSUPPORTED and name not in _UNSUPPORTED_UNLESS_NONE:
            raise TypeError(f"Collector has no keyword {name!r}.{suggestion(name, known)}")
        if value is not None and value is not _UNSUPPORTED.get(name):
            raise NotImplementedError(f"Collector does not support {name}={value!r}.")


def placed(policy: Any, device: torch.device | None) -> Any:
    """`policy`, or a copy of it if it is not on `device`. Moving it would take it from the optimiser's device."""
    if device is None or not isinstance(policy, nn.Module):
        return policy
    device = torch.empty(0, device=device).device  # with its index
    if all(tensor.device == device for tensor in (*policy.parameters(), *policy.buffers())):
        return policy
    return copy.deepcopy(policy).to(device)


def prepared_env(source: Any, kwargs: Mapping[str, Any] | None, device: Any, max_steps: int | None) -> EnvBase:
    if isinstance(source, EnvBase) and kwargs:
        raise TypeError("create_env_kwargs needs a function that makes the env, not an env.")
    env = source(**(kwargs or {})) if callable(source) and not isinstance(source, EnvBase) else source
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an EnvBase, or a function that makes one, got {type(env).__name__}.")
    env = env if device is None else env.to(device)
    if max_steps is None or max_steps <= 0:
        return env
    if any(as_path(key)[-1] == "step_count" for key in env.observation_keys):
        raise ValueError(
            "The env has a step_count already: set its StepCounter's max_steps instead of max_frames_per_traj."
        )
    return TransformedEnv(env, StepCounter(max_steps), auto_unwrap=False)
