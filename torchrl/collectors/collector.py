"""Collects batches from one env, in this process."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.base import _is_leaf_nontensor
from torch import nn

from torchrl._checks import whole_number
from torchrl.collectors._arguments import placed, prepared_env, refuse_keywords
from torchrl.collectors._buffer_feed import BufferFeed
from torchrl.collectors.utils import split_trajectories
from torchrl.data._layout import as_key, fetch, put, wrap
from torchrl.data.replay_buffers import ReplayBuffer
from torchrl.data.tensor_specs.base import as_device
from torchrl.envs import EnvBase
from torchrl.envs._in_place import NativeRollout, explain_stepping, native_rollout
from torchrl.envs._rollout import as_policy, merged, on_device, require_truncated, run_steps, truncate_last_step
from torchrl.envs._steps import Steps
from torchrl.modules.exploration_type import ExplorationType, set_exploration_type
from torchrl.ops.lanes import Explanation, Guard, Lane, Unsupported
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
    it always acts with its current weights. Only one on another device than `policy_device` is copied there, and then
    `update_policy_weights_` brings the copy up to date.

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
        replay_buffer: `extend` it with each batch, and yield None.
        pre_collect_hook, post_collect_hook: called before each batch, and with it afterwards.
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
        pre_collect_hook: Callable[[], Any] | None = None,
        post_collect_hook: Callable[[TensorDictBase], Any] | None = None,
        use_buffers: bool | None = None,
        return_same_td: bool = False,
        compile_policy: Any = None,
        cudagraph_policy: Any = None,
        no_cuda_sync: bool = False,
        **unsupported: Any,
    ) -> None:
        refuse_keywords(unsupported, inspect.signature(Collector.__init__).parameters)
        if policy is not None and policy_factory is not None:
            raise TypeError("Give either policy or policy_factory.")
        if replay_buffer is not None and not isinstance(replay_buffer, ReplayBuffer):
            raise TypeError(f"replay_buffer must be a ReplayBuffer, got {type(replay_buffer).__name__}.")
        env_device, self._policy_device, self.storing_device = (
            as_device(device if given is None else given) for given in (env_device, policy_device, storing_device)
        )
        self.env = prepared_env(create_env_fn, create_env_kwargs, env_device, max_frames_per_traj)
        if set_truncated:
            require_truncated(self.env)
        envs, asked = self.env.batch_size.numel(), whole_number("frames_per_batch", frames_per_batch)
        self._steps = -(-asked // envs)
        self.frames_per_batch = self._steps * envs
        self.total_frames = -1 if total_frames in (None, -1) else whole_number("total_frames", total_frames)
        if self.frames_per_batch != asked:
            warnings.warn(f"frames_per_batch is rounded up to {self.frames_per_batch}, for {envs} envs.", stacklevel=2)
        self.init_random_frames = max(0, whole_number("init_random_frames", init_random_frames or 0, -1))
        self.reset_at_each_iter, self.set_truncated, self.postproc = reset_at_each_iter, set_truncated, postproc
        self.split_trajs, self.track_traj_ids, self.replay_buffer = split_trajs, track_traj_ids, replay_buffer
        self.pre_collect_hook, self.post_collect_hook = pre_collect_hook, post_collect_hook
        self.exploration_type = exploration_type
        self._trust_policy, self.closed, self._frames = bool(trust_policy), False, 0

        self._lane: Lane[NativeRollout] = Lane()
        self._recorder = Steps()
        self._feed: BufferFeed | None = None
        # The input of the next step is `_current`, unless a lane is `_running`, which then holds it in its arrays.
        self._current: TensorDictBase | None = None
        self._running: NativeRollout | None = None
        self._batch_size = torch.Size((*self.env.batch_size, self._steps))
        self._names = [*[None] * self.env.ndim, "time"]
        self._traj_ids = torch.arange(envs, device="cpu").view(self.env.batch_size)
        self._next_traj_id, self._ids_are_used = envs, False
        # A batch in which no episode ends, as most short ones are, needs only a copy of the ids.
        self._no_ends = torch.zeros((*self._batch_size, 1), dtype=torch.bool, device="cpu")
        self._unchanged_ids = self._traj_ids[..., None].expand(self._batch_size)
        self._adopt(policy if policy_factory is None else policy_factory())

    @property
    def exploration_type(self) -> ExplorationType | None:
        return self._exploring.type

    @exploration_type.setter
    def exploration_type(self, kind: ExplorationType | str | None) -> None:
        self._exploring = set_exploration_type(kind)

    def _adopt(self, policy: Callable | None) -> None:
        local = placed(policy, self._policy_device)
        acting = as_policy(local, self.env, self._trust_policy)
        if acting is not None and self._policy_device not in (None, self.env.device or torch.device("cpu")):
            acting = on_device(acting, self._policy_device, self.env)
        self.policy, self._source_policy, self._acting, self._is_checked = local, policy, acting, False
        self._other_outputs: TensorDictBase | None = None
        if isinstance(local, nn.Module) and any(map(nn.parameter.is_lazy, local.parameters())):
            self._example_outputs()  # scripts build their optimisers next, and those need the real parameters

    def set_policy(self, policy: Callable | None, *, cut_episodes: bool = False) -> None:
        """Acts with `policy` from the next batch on. `cut_episodes` also ends the running episodes: see `reset`."""
        as_policy(policy, self.env, self._trust_policy)  # refuses a bad policy before anything changes
        if cut_episodes:
            self.reset()
        elif self._current is not None or self._running is not None:
            self._current = self._input().select(*self._env_keys, strict=False)
        self._adopt(policy)

    def _input(self) -> TensorDictBase:
        if self._running is not None:
            self._current, self._running = self._running.current(), None
        if self._current is None:
            with torch.no_grad():
                self._current = self.env.reset()
            self._env_keys = [*self._current.keys(True, True, is_leaf=_is_leaf_nontensor), *self.env.state_keys]
        return self._current

    def _example_outputs(self) -> TensorDictBase:
        """An example of all that the policy writes besides the action."""
        if self._other_outputs is None:
            given = self._input().clone()
            with torch.no_grad(), torch.random.fork_rng(devices=[]), set_exploration_type(self.exploration_type):
                outputs = merged(given, self._acting(given))  # type: ignore[misc]
                self.env._contract.check_actions(outputs, thoroughly=True)
            self._other_outputs = outputs.exclude(*self.env.fake_tensordict().keys(True, True), *self._env_keys)
        return self._other_outputs

    def _is_finished(self) -> bool:
        if self.closed:
            raise RuntimeError("This collector has been shut down.")
        return 0 <= self.total_frames <= self._frames

    def _next_batch(self) -> TensorDictBase:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self.reset_at_each_iter:
            self._abandon_episodes()
        warms_up = self._frames < self.init_random_frames and self._acting is not None
        others = self._example_outputs() if warms_up else None
        batch = self._collecting(self._collect, None if warms_up else self._acting)
        for key, example in () if others is None else others.items(True, True):
            batch.set(key, example.new_zeros(batch.batch_size + example.shape[self.env.ndim :]))
        self._frames += self.frames_per_batch
        if self.track_traj_ids:
            ids = wrap({"traj_ids": self._numbered(batch)}, self._batch_size, batch.device, list(self._names))
            put(batch, "collector", ids)
        return self._delivered(batch)

    def _collecting(self, collect: Callable[..., Any], *arguments: Any) -> Any:
        # This is `torch.no_grad()` without its five Python calls, which off-policy training would pay at every frame.
        tracks_gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            with self._exploring:
                return collect(*arguments)
        except BaseException:
            self.reset()  # steps were lost, so the running episodes cannot go on
            raise
        finally:
            torch._C._set_grad_enabled(tracks_gradients)

    def _collect(self, policy: Callable | None) -> TensorDictBase:
        lane = native_rollout(self._lane, self.env, policy, lambda: policy)
        if lane is not None and (lane is self._running or lane.load(self._input())):
            self._running = lane
            return lane.run(self._steps, AtDone.RESET)
        env, first = self.env, not self._is_checked
        batch, last = run_steps(env, policy, self._input(), self._recorder, self._steps, "never", first=first)
        self._is_checked = policy is self._acting
        self._current = env.maybe_reset(env.step_mdp(last))
        return batch

    def _require_plain_batches(self) -> None:
        """Raises `Unsupported` unless a batch is just what the rollout lane gives."""
        extras = (self.postproc, self.replay_buffer, self.pre_collect_hook, self.post_collect_hook, self.storing_device)
        if (
            any(extra is not None for extra in extras)
            or self.reset_at_each_iter
            or self.set_truncated
            or self.split_trajs
        ):
            raise Unsupported("the collector has hooks, or changes, moves or stores its batches")
        if self.track_traj_ids:
            raise Unsupported("the collector numbers trajectories: pass track_traj_ids=False")

    def _bound(self) -> tuple[TensorDictBase, Callable[[], bool], Guard]:
        """For a caller that shows no batch to the user: one batch, a function that fills it again or returns False at
        the end, and the guard that it relies on.
        """
        with self._exploring:
            lane = native_rollout(self._lane, self.env, self._acting, lambda: self._acting)
        if lane is None or lane is not self._running or self._frames < self.init_random_frames:
            raise Unsupported("the collector is not running a native policy")
        (batch, fill), runs_user_code = lane.bound(self._steps), self.env._runs_user_code()

        def collect() -> bool:
            if self._is_finished():
                return False
            if runs_user_code:
                self._collecting(fill)
            else:  # nothing reads the modes, and setting them costs a fortieth of a small SAC round
                try:
                    fill()
                except BaseException:
                    self.reset()
                    raise
            self._frames += self.frames_per_batch
            return True

        return batch, collect, self._lane.guard

    def _numbered(self, batch: TensorDictBase) -> torch.Tensor:
        self._ids_are_used = True
        ends = fetch(fetch(batch, "next"), "done")
        if ends is not None and ends.is_cpu and torch.equal(ends, self._no_ends):
            return self._unchanged_ids.clone(memory_format=torch.contiguous_format)
        if ends is None or ends.shape != self._no_ends.shape:
            flags = [batch.get(as_key(("next", key))) for _, key in self.env._contract.ends]
            ends = torch.cat([flag.reshape(*self._batch_size, -1) for flag in flags], -1).any(-1)
        ids, self._next_traj_id = number_trajectories(ends, self._traj_ids, self._next_traj_id)
        return ids

    def _delivered(self, batch: TensorDictBase) -> TensorDictBase:
        if self.set_truncated:
            truncate_last_step(self.env, batch)
        if self.storing_device is not None and batch.device != self.storing_device:
            batch = batch.to(self.storing_device)
        if self.split_trajs:
            batch = split_trajectories(batch, prefix="collector")
        if self.postproc is not None:
            batch = self.postproc(batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        if self.replay_buffer is None:
            return batch
        if self._feed is None or self._feed.buffer is not self.replay_buffer:
            self._feed = BufferFeed(self.replay_buffer)
        self._feed.write(batch)
        return None

    def reset(self) -> None:
        """Cuts the running episodes: the next batch starts new ones, with new trajectory ids.

        In `replay_buffer`, the last stored step of each becomes done and truncated, so that no return or slice runs
        on into the next episode. Batches that were handed out stay as they are.
        """
        if self._feed is not None and not self.split_trajs:  # a split batch has one row for each trajectory anyway
            self._feed.truncate(self._traj_ids.numel(), self._steps, self.env._contract.done_keys)
        self._abandon_episodes()

    def _abandon_episodes(self) -> None:
        if self._ids_are_used:
            envs = self._traj_ids.numel()
            self._traj_ids.copy_(torch.arange(envs, device="cpu").view(self.env.batch_size) + self._next_traj_id)
            self._next_traj_id += envs
        self._current, self._running, self._ids_are_used = None, None, False

    def set_seed(self, seed: int, static_seed: bool = False) -> int | None:
        """Seeds the env and starts new episodes. Returns the next seed."""
        next_seed = self.env.set_seed(seed, static_seed=static_seed)
        self.reset()
        return next_seed

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Loads a module's, a TensorDict's or a state dict's weights; by default, those of the given policy."""
        weights: Any = self._source_policy if policy_or_weights is None else policy_or_weights
        if weights is self.policy:
            return
        if not isinstance(self.policy, nn.Module):
            raise TypeError("Only a policy that is an nn.Module can take weights.")
        if isinstance(weights, TensorDictBase):
            weights = weights.flatten_keys(".").to_dict()
        self.policy.load_state_dict(weights.state_dict() if isinstance(weights, nn.Module) else weights)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Ends collection. Calling it twice is harmless."""
        was_closed, self.closed = self.closed, True
        if close_env and not was_closed:
            with contextlib.suppress(() if raise_on_error else Exception):  # type: ignore[arg-type]
                self.env.close()

    def state_dict(self) -> dict[str, Any]:
        """The counters and the env's module state. Running episodes are not saved: a loaded collector starts anew."""
        state = {"frames": self._frames, "next_traj_id": self._next_traj_id, "env_state_dict": self.env.state_dict()}
        return state | ({"policy_state_dict": self.policy.state_dict()} if isinstance(self.policy, nn.Module) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env.load_state_dict(state["env_state_dict"])
        if "policy_state_dict" in state:
            self.update_policy_weights_(state["policy_state_dict"])
        self._frames, self._next_traj_id = state["frames"], state["next_traj_id"]
        self._feed, self._ids_are_used = None, self._frames > 0
        if not self._frames:
            self._traj_ids.copy_(torch.arange(self._traj_ids.numel(), device="cpu").view(self.env.batch_size))
        self._abandon_episodes()

    def _explain(self) -> Explanation:
        with set_exploration_type(self.exploration_type):
            return explain_stepping(self.env, self._acting, "Collector")

    def __repr__(self) -> str:
        return f"Collector(frames_per_batch={self.frames_per_batch}, total_frames={self.total_frames})"
