"""Wrappers for simulators."""

from torchrl.envs.libs.gym import GymEnv, GymWrapper, gym_backend, set_gym_backend

__all__ = ["GymEnv", "GymWrapper", "gym_backend", "set_gym_backend"]
