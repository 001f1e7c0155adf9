"""Collects batches from one env, in this process."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl._checks import refuse, whole_number
from torchrl.collectors.utils import split_trajectories
from torchrl.data._layout import as_key, entries, put, wrap
from torchrl.data.replay_buffers import ReplayBuffer
from torchrl.envs import EnvBase, StepCounter, TransformedEnv
from torchrl.envs._in_place import NativeRollout, explain_stepping, native_rollout
from torchrl.envs._rollout import act, as_policy, on_device, run_steps, truncate_last_step
from torchrl.modules.exploration_type import ExplorationType, set_exploration_type
from torchrl.ops.lanes import Explanation, Lane
from torchrl.ops.stepping import AtDone, number_trajectories


class BaseCollector:
    """An iterable of batches."""

    frames_per_batch: int
    total_frames: int

    def __iter__(self) -> Iterator[TensorDictBase]:
        while not self._is_finished():
            yield self._next_batch()

    def next(self) -> TensorDictBase | None:
        """The next batch, or None when `total_frames` have been collected."""
        return None if self._is_finished() else self._next_batch()

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("A collector without total_frames has no length.")
        return -(-self.total_frames // self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def _is_finished(self) -> bool:
        raise NotImplementedError

    def _next_batch(self) -> TensorDictBase:
        raise NotImplementedError


class Collector(BaseCollector):
    """Runs `policy` in an env, and yields new batches `[*B, frames_per_batch / B]` without gradients.

    Episodes carry on across batches, and `("collector", "traj_ids")` numbers them. The policy is used, not copied, so
    it always acts with its current weights.

    Args:
        create_env_fn: an env, or a function that makes one from `create_env_kwargs`.
        policy: as for `EnvBase.rollout`. `policy_factory` makes one instead.
        total_frames: when to stop, rounded up to whole batches; -1 for never.
        device: the default for `env_device`, `policy_device` and `storing_device`.
        max_frames_per_traj: adds a `StepCounter` that truncates episodes.
        init_random_frames: act at random for this long, rounded up to whole batches. The policy's other outputs are 0.
        reset_at_each_iter: start new episodes in every batch.
        set_truncated: mark each batch's last step as truncated and done.
        postproc, split_trajs: applied to each batch; see `split_trajectories`.
        replay_buffer: write each batch there, and yield None.
        use_buffers, return_same_td, compile_policy, cudagraph_policy, no_cuda_sync: they only tune the published
            library's speed, and have no effect.
    """

    def __init__(
        self,
        create_env_fn: EnvBase | Callable[..., EnvBase],
        policy: Callable | None = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = -1,
        policy_factory: Callable[[], Callable] | None = None,
        device: Any = None,
        storing_device: Any = None,
        policy_device: Any = None,
        env_device: Any = None,
        create_env_kwargs: Mapping[str, Any] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        track_traj_ids: bool = True,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        set_truncated: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        trust_policy: bool | None = None,
        use_buffers: bool | None = None,
        return_same_td: bool = False,
        compile_policy: Any = None,
        cudagraph_policy: Any = None,
        no_cuda_sync: bool = False,
        **unsupported: Any,
    ) -> None:
        refuse(self, **unsupported)
        if policy is not None and policy_factory is not None:
            raise TypeError("Give either policy or policy_factory.")
        self.env = _prepared_env(create_env_fn, create_env_kwargs, env_device or device, max_frames_per_traj)
        envs, asked = self.env.batch_size.numel(), whole_number("frames_per_batch", frames_per_batch)
        self._steps = -(-asked // envs)
        self.frames_per_batch = self._steps * envs
        self.total_frames = -1 if total_frames in (None, -1) else whole_number("total_frames", total_frames)
        if self.frames_per_batch != asked:
            warnings.warn(f"frames_per_batch is rounded up to {self.frames_per_batch}, for {envs} envs.", stacklevel=2)
        self.init_random_frames = max(0, whole_number("init_random_frames", init_random_frames or 0, -1))
        self.reset_at_each_iter, self.set_truncated, self.postproc = reset_at_each_iter, set_truncated, postproc
        self.split_trajs, self.track_traj_ids, self.replay_buffer = split_trajs, track_traj_ids, replay_buffer
        self.exploration_type = None if exploration_type is None else ExplorationType(exploration_type)
        self.storing_device, self._policy_device = storing_device or device, policy_device or device
        self._trust_policy, self.closed, self._frames = bool(trust_policy), False, 0

        self._lane: Lane[NativeRollout] = Lane()
        # The input of the next step is `_current`, unless a lane is `_running`, which then holds it in its arrays.
        self._current: TensorDictBase | None = None
        self._running: NativeRollout | None = None
        self._traj_ids = torch.arange(envs, device="cpu").view(self.env.batch_size)
        self._next_traj_id = envs
        self._adopt(policy if policy_factory is None else policy_factory())

    def _adopt(self, policy: Callable | None) -> None:
        acting = as_policy(policy, self.env, self._trust_policy)
        if acting is not None and self._policy_device is not None:
            if isinstance(policy, nn.Module):
                policy.to(self._policy_device)
            if torch.device(self._policy_device) != (self.env.device or torch.device("cpu")):
                acting = on_device(acting, self._policy_device, self.env)
        self.policy, self._acting, self._is_checked = policy, acting, False
        self._other_outputs: TensorDictBase | None = None
        if isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, policy.parameters())):
            self._example_outputs()  # scripts build their optimisers next, and those need the real parameters

    def set_policy(self, policy: Callable | None, *, cut_episodes: bool = False) -> None:
        """Acts with `policy` from the next batch on. With `cut_episodes`, that batch starts new episodes."""
        if cut_episodes:
            self.reset()
        elif self._current is not None or self._running is not None:
            env_keys = [*self.env.observation_keys, *self.env.state_keys, *self.env.done_keys]
            self._current = self._input().select(*env_keys, strict=False)
        self._adopt(policy)

    def _input(self) -> TensorDictBase:
        if self._running is not None:
            self._current, self._running = self._running.current(), None
        if self._current is None:
            self._current = self.env.reset()
        return self._current

    def _example_outputs(self) -> TensorDictBase:
        """An example of all that the policy writes besides the action."""
        if self._other_outputs is None:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), set_exploration_type(self.exploration_type):
                outputs = act(self.env, self._acting, self._input().clone())
                self.env._contract.check_actions(outputs, thoroughly=True)
            declared = self.env.fake_tensordict().keys(True, True)
            self._other_outputs = outputs.exclude(*declared)
        return self._other_outputs

    def _is_finished(self) -> bool:
        if self.closed:
            raise RuntimeError("This collector has been shut down.")
        return 0 <= self.total_frames <= self._frames

    def _next_batch(self) -> TensorDictBase:
        if self.reset_at_each_iter:
            self.reset()
        warms_up = self._frames < self.init_random_frames and self._acting is not None
        with torch.no_grad(), set_exploration_type(self.exploration_type):
            others = self._example_outputs() if warms_up else None
            batch = self._collect(None if warms_up else self._acting)
        for key, example in () if others is None else others.items(True, True):
            batch.set(key, example.new_zeros(batch.batch_size + example.shape[self.env.ndim :]))
        self._frames += self.frames_per_batch
        if self.track_traj_ids:
            ids, self._next_traj_id = number_trajectories(self._ends(batch), self._traj_ids, self._next_traj_id)
            put(batch, "collector", wrap({"traj_ids": ids}, batch.batch_size, batch.device, batch.names))
        return self._delivered(batch)

    def _collect(self, policy: Callable | None) -> TensorDictBase:
        lane = native_rollout(self._lane, self.env, policy, lambda: policy)
        if lane is not None and (lane is self._running or lane.load(self._input())):
            self._running = lane
            return lane.run(self._steps, AtDone.RESET)
        batch, last = run_steps(self.env, policy, self._input(), self._steps, "never", first=not self._is_checked)
        self._is_checked = policy is self._acting
        self._current = self.env.maybe_reset(self.env.step_mdp(last))
        return batch

    def _ends(self, batch: TensorDictBase) -> torch.Tensor:
        done = entries(entries(batch)["next"]).get("done")
        if done is not None and done.shape[-1] == 1 and done.ndim == batch.ndim + 1:
            return done
        flags = [batch.get(as_key(("next", key))).reshape(*batch.batch_size, -1) for _, key in self.env._contract.ends]
        return torch.cat(flags, -1).any(-1)

    def _delivered(self, batch: TensorDictBase) -> TensorDictBase:
        if self.set_truncated:
            truncate_last_step(self.env, batch)
        if self.storing_device is not None:
            batch = batch.to(self.storing_device)
        if self.split_trajs:
            batch = split_trajectories(batch, prefix="collector")
        if self.postproc is not None:
            batch = self.postproc(batch)
        if self.replay_buffer is None:
            return batch
        flatten = self.replay_buffer.storage.ndim == 1 and not self.split_trajs
        self.replay_buffer.extend(batch.reshape(-1) if flatten and batch.ndim > 1 else batch)
        return None

    def reset(self) -> None:
        """Abandons the running episodes: the next batch starts new ones, with new trajectory ids."""
        if self._frames and (self._current is not None or self._running is not None):
            envs = self._traj_ids.numel()
            self._traj_ids = torch.arange(envs, device="cpu").view(self.env.batch_size) + self._next_traj_id
            self._next_traj_id += envs
        self._current = self._running = None

    def set_seed(self, seed: int, static_seed: bool = False) -> int | None:
        """Seeds the env and starts new episodes. Returns the next seed."""
        self.reset()
        return self.env.set_seed(seed, static_seed=static_seed)

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Loads a module's, a TensorDict's or a state dict's weights. With none it does nothing: weights are shared."""
        weights = policy_or_weights
        if weights is None or weights is self.policy:
            return
        if not isinstance(self.policy, nn.Module):
            raise TypeError("Only a policy that is an nn.Module can take weights.")
        if isinstance(weights, TensorDictBase):
            weights = weights.flatten_keys(".").to_dict()
        self.policy.load_state_dict(weights.state_dict() if isinstance(weights, nn.Module) else weights)

    def shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        """Ends collection. Calling it twice is harmless."""
        if close_env and not self.closed:
            self.env.close()
        self.closed = True

    def state_dict(self) -> dict[str, Any]:
        """The counters and the env's module state. Running episodes are not saved: a loaded collector starts anew."""
        state = {"frames": self._frames, "next_traj_id": self._next_traj_id, "env_state_dict": self.env.state_dict()}
        return state | ({"policy_state_dict": self.policy.state_dict()} if isinstance(self.policy, nn.Module) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env.load_state_dict(state["env_state_dict"])
        self.update_policy_weights_(state.get("policy_state_dict"))
        self._frames, self._next_traj_id, self._running = state["frames"], state["next_traj_id"], None
        self._current = wrap({}, self.env.batch_size)  # stands for the saved run's episodes, which `reset` abandons
        self.reset()

    def _explain(self) -> Explanation:
        with set_exploration_type(self.exploration_type):
            return explain_stepping(self.env, self._acting, "Collector")

    def __repr__(self) -> str:
        return f"Collector(frames_per_batch={self.frames_per_batch}, total_frames={self.total_frames})"


def _prepared_env(source: Any, kwargs: Mapping[str, Any] | None, device: Any, max_steps: int | None) -> EnvBase:
    if isinstance(source, EnvBase) and kwargs:
        raise TypeError("create_env_kwargs needs a function that makes the env, not an env.")
    env = source(**(kwargs or {})) if callable(source) and not isinstance(source, EnvBase) else source
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an EnvBase, or a function that makes one, got {type(env).__name__}.")
    env = env if device is None else env.to(device)
    if max_steps is None or max_steps <= 0:
        return env
    if any(isinstance(module, StepCounter) for module in env.modules()):
        raise ValueError("The env has a StepCounter already: set its max_steps instead of max_frames_per_traj.")
    return TransformedEnv(env, StepCounter(max_steps), auto_unwrap=False)
