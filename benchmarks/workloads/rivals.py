"""The races, for RLtools and Stable-Baselines3, with the settings of `preset=race`.

What no setting makes equal between RLtools and us:

- It wants actions in [-1, 1], so `_UnitTorque` doubles them: one more Python call and one product for each step.
- Each library initialises weights, and maps the actor's output to a deviation, in its own way.
- Its Adam has an epsilon of 1e-7; ours has 1e-8 in SAC and 1e-5 in PPO.
- Its SAC works out the target once for each critic, and trains the actor against the critics that it has just stepped.
  Ours works out one target, and takes all gradients before any step.
- Its PPO runs the critic once over a batch for the advantages, and has one optimiser for each network.
- It is compiled for these very shapes, with `-march=native -ffast-math`.
"""

import ctypes.util
import functools
import importlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from workloads import Result

_NETWORKS = {
    f"{network}_{name}": value
    for network in ("ACTOR", "CRITIC")
    for name, value in {"HIDDEN_DIM": 64, "NUM_LAYERS": 3, "ACTIVATION_FUNCTION": "RELU"}.items()  # the output counts
}
RLTOOLS_SETTINGS: dict[str, dict[str, Any]] = {
    "sac": {
        "STEP_LIMIT": 10_000,
        "N_WARMUP_STEPS": 100,
        "N_ENVIRONMENTS": 1,
        "ACTOR_BATCH_SIZE": 100,
        "CRITIC_BATCH_SIZE": 100,
        "OPTIMIZER_ALPHA": 1e-3,
        "GAMMA": 0.99,
        "CRITIC_POLYAK": 1 - 0.005,
        "ALPHA": 0.5,
        "ADAPTIVE_ALPHA": True,
    },
    "ppo": {
        "STEP_LIMIT": 73,  # its loop stops once past the limit, so this gives 74 rounds
        "N_ENVIRONMENTS": 4,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024,
        "N_EPOCHS": 2,
        "BATCH_SIZE": 256,
        "OPTIMIZER_ALPHA": 1e-3,
        "GAMMA": 0.9,
        "LAMBDA": 0.95,
        "EPSILON_CLIP": 0.2,
        "ACTION_ENTROPY_COEFFICIENT": 0.0,
        "NORMALIZE_ADVANTAGE": True,
        "INITIAL_ACTION_STD": 1.0,  # a torque of 2, as ours
    },
}
_FRAMES_PER_STEP = {"sac": 1, "ppo": 4096}
_TRIAL_STEPS = {"sac": 400, "ppo": 1}
_BLAS_FILES = {"MKL": "libmkl_core", "OpenBLAS": "openblas"}
_TORQUE = np.array([2.0], np.float32)


class _UnitTorque:
    """Pendulum with actions in [-1, 1]. Gymnasium's `RescaleAction` would charge RLtools more for each step."""

    action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, seed: int) -> None:
        env = gymnasium.make("Pendulum-v1")
        env.reset(seed=seed)
        self.spec, self.observation_space, self.reset, self._step = env.spec, env.observation_space, env.reset, env.step

    def step(self, action: np.ndarray) -> tuple:
        return self._step(action * _TORQUE)


def _mean_return(env: Any, act: Callable[[np.ndarray], np.ndarray], episodes: int) -> float:
    total = 0.0
    for _ in range(episodes):
        (observation, _), done = env.reset(), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def _trained(module: Any, seed: int, steps: int) -> tuple[Any, float]:
    seeds = itertools.count(100 * seed)
    module.set_environment_factory(lambda: _UnitTorque(next(seeds)))
    state = module.State(seed)
    started = time.perf_counter()
    for _ in range(steps):
        state.step()
    return state, time.perf_counter() - started


def _compiled(algorithm: str, blas: str) -> Any:
    compile_loop = getattr(importlib.import_module("rltools"), algorithm.upper())
    # RLtools reads RL_TOOLS_DISABLE_MKL into this once, on import. Without MKL it links the system's BLAS.
    vars(importlib.import_module("rltools.src.accelerate"))["disable_mkl"] = blas != "MKL"
    settings = {**_NETWORKS, **RLTOOLS_SETTINGS[algorithm], "enable_evaluation": False, "force_blas": True}
    module = compile_loop(lambda: _UnitTorque(0), interface_name=f"race_{blas}", **settings)
    if _BLAS_FILES[blas] not in Path("/proc/self/maps").read_text():
        raise RuntimeError(f"RLtools was built for {blas}, but did not load it.")
    return module


@functools.cache
def _fastest_build(algorithm: str) -> tuple[str, Any]:
    """Tries RLtools with MKL and, where the system has it, with OpenBLAS: MKL holds back on AMD's processors."""
    has_openblas = ctypes.util.find_library("openblas") and any(Path("/usr/lib").glob("*/libblas.so"))
    modules = {blas: _compiled(algorithm, blas) for blas in ("MKL", "OpenBLAS")[: 2 if has_openblas else 1]}
    trials = [(_trained(modules[blas], 0, _TRIAL_STEPS[algorithm])[1], blas) for blas in [*modules] * 4]
    print("Seconds in short trials:", sorted(trials), flush=True)
    blas = min(trials)[1]
    return blas, modules[blas]


def rltools(seed: int, algorithm: str, frames: int, episodes: int) -> Result:
    blas, module = _fastest_build(algorithm)
    steps = frames // _FRAMES_PER_STEP[algorithm]
    state, seconds = _trained(module, seed, steps)
    mean_return = _mean_return(_UnitTorque(10_000 + seed), state.action, episodes)
    frames = steps * _FRAMES_PER_STEP[algorithm]
    return {"seconds": seconds, "frames": frames, "return": mean_return, "note": blas}


def stable_baselines3(seed: int, algorithm: str, frames: int, episodes: int) -> Result:
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")] * RLTOOLS_SETTINGS[algorithm]["N_ENVIRONMENTS"])
    policy = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU}
    if algorithm == "sac":
        settings = {"learning_starts": 100, "batch_size": 100, "gamma": 0.99, "tau": 0.005, "ent_coef": "auto_0.5"}
    else:
        settings = {"n_steps": 1024, "n_epochs": 2, "batch_size": 256, "gamma": 0.9, "gae_lambda": 0.95}
        policy["log_std_init"] = float(np.log(2.0))
    model = getattr(sb3, algorithm.upper())(
        "MlpPolicy", env, learning_rate=1e-3, policy_kwargs=policy, seed=seed, device="cpu", **settings
    )
    started = time.perf_counter()
    model.learn(frames)
    seconds = time.perf_counter() - started
    test_env = gymnasium.make("Pendulum-v1")
    test_env.reset(seed=10_000 + seed)
    mean_return = _mean_return(test_env, lambda seen: model.predict(seen, deterministic=True)[0], episodes)
    return {"seconds": seconds, "frames": model.num_timesteps, "return": mean_return}
