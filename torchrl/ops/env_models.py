"""What each native env is: its names, bounds and first state, and its physics as a torch reference.

The kernels in `csrc/envs/` hold the same physics, under the same class names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

Range = tuple[float, float]
Rows = Sequence[Tensor]  # one `[envs]` tensor for each entry of a vector


class Parameter(NamedTuple):
    """A physical parameter. None may be negative."""

    default: float
    may_be_zero: bool = False


class Model:
    """One kind of env. States and parameters are float64, in the order of their tables; actions are float32."""

    max_episode_steps: ClassVar[int]
    first_state: ClassVar[Mapping[str, Range]]  # drawn uniformly
    parameters: ClassVar[Mapping[str, Parameter]]
    observation_bounds: ClassVar[Sequence[Range]]
    choices: ClassVar[int] = 0  # the number of discrete actions, whose index arrives as action[0]
    action_bounds: ClassVar[Sequence[Range]] = ()  # of a continuous action

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, Tensor | float, Tensor | bool]:
        """The next state, the reward, and whether the episode terminates."""
        raise NotImplementedError

    @staticmethod
    def observe(state: Rows) -> Rows:
        return state


def _within(*limits: float) -> list[Range]:
    return [(-limit, limit) for limit in limits]


def _wrapped(angle: Tensor) -> Tensor:
    return angle - (angle / math.tau).round() * math.tau


class CartPole(Model):
    max_episode_steps = 500
    first_state: ClassVar = dict.fromkeys(("position", "velocity", "angle", "angular_velocity"), (-0.05, 0.05))
    parameters: ClassVar = {
        "gravity": Parameter(9.8, may_be_zero=True),
        "cart_mass": Parameter(1.0),
        "pole_mass": Parameter(0.1),
        "half_length": Parameter(0.5),
        "force": Parameter(10.0, may_be_zero=True),
    }
    observation_bounds = _within(4.8, math.inf, math.radians(24), math.inf)
    choices = 2

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, float, Tensor]:
        _, velocity, angle, spin = state
        gravity, cart_mass, pole_mass, half_length, force = parameters
        sin, cos, mass = angle.sin(), angle.cos(), cart_mass + pole_mass
        lever = pole_mass * half_length / mass
        push = force * (2 * action[0] - 1) / mass + lever * spin**2 * sin
        angular_acceleration = (gravity * sin - cos * push) / (half_length * (4 / 3) - lever * cos**2)
        rates = velocity, push - lever * angular_acceleration * cos, spin, angular_acceleration
        state = _moved(state, 0.02, rates)
        return state, 1.0, (state[0].abs() > 2.4) | (state[2].abs() > 24 * math.pi / 360)


def _moved(state: Rows, dt: float, rates: Rows) -> Rows:
    return [value + dt * rate for value, rate in zip(state, rates, strict=True)]


class Pendulum(Model):
    max_episode_steps = 200
    first_state: ClassVar = {"angle": (-math.pi, math.pi), "angular_velocity": (-1.0, 1.0)}
    parameters: ClassVar = {
        "gravity": Parameter(10.0, may_be_zero=True),
        "mass": Parameter(1.0),
        "length": Parameter(1.0),
    }
    observation_bounds = _within(1, 1, 8)
    action_bounds = _within(2)

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, Tensor, bool]:
        (angle, spin), (gravity, mass, length), torque = state, parameters, action[0].clamp(-2, 2)
        drive = (3 / (mass * length**2)).float() * torque  # float32, as in Gymnasium
        next_spin = (spin + (3 * gravity / (2 * length) * angle.sin() + drive) * 0.05).clamp(-8, 8)
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        return (angle + next_spin * 0.05, next_spin), -cost, False

    @staticmethod
    def observe(state: Rows) -> Rows:
        return state[0].cos(), state[0].sin(), state[1]


class Acrobot(Model):
    max_episode_steps = 500
    first_state: ClassVar = dict.fromkeys(
        ("angle_1", "angle_2", "angular_velocity_1", "angular_velocity_2"), (-0.1, 0.1)
    )
    parameters: ClassVar = {
        "mass_1": Parameter(1.0),
        "mass_2": Parameter(1.0),
        "length_1": Parameter(1.0),
        "center_1": Parameter(0.5, may_be_zero=True),
        "center_2": Parameter(0.5, may_be_zero=True),
        "inertia": Parameter(1.0),
        "torque": Parameter(1.0, may_be_zero=True),
    }
    observation_bounds = _within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    choices = 3

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, Tensor, Tensor]:
        mass_1, mass_2, length_1, center_1, center_2, inertia, torque = parameters
        coupling, gravity, dt = mass_2 * length_1 * center_2, 9.8, 0.2

        def slope(at: Rows) -> Rows:
            # The mass matrix [[a, b], [b, c]] times the accelerations equals the two forces.
            upper, elbow, spin_1, spin_2 = at
            c = mass_2 * center_2**2 + inertia
            b = c + coupling * elbow.cos()
            a = mass_1 * center_1**2 + mass_2 * length_1**2 + inertia + b + coupling * elbow.cos()
            weight_2 = mass_2 * center_2 * gravity * (upper + elbow).sin()
            weight_1 = (mass_1 * center_1 + mass_2 * length_1) * gravity * upper.sin() + weight_2
            force_1 = coupling * elbow.sin() * spin_2 * (spin_2 + 2 * spin_1) - weight_1
            force_2 = torque * (action[0] - 1) - coupling * elbow.sin() * spin_1**2 - weight_2
            determinant = a * c - b * b
            return spin_1, spin_2, (c * force_1 - b * force_2) / determinant, (a * force_2 - b * force_1) / determinant

        slopes = [slope(state)]
        for reach in (dt / 2, dt / 2, dt):
            slopes.append(slope(_moved(state, reach, slopes[-1])))
        rates = [k1 + 2 * k2 + 2 * k3 + k4 for k1, k2, k3, k4 in zip(*slopes, strict=True)]
        upper, elbow, spin_1, spin_2 = _moved(state, dt / 6, rates)
        spins = spin_1.clamp(-4 * math.pi, 4 * math.pi), spin_2.clamp(-9 * math.pi, 9 * math.pi)
        is_up = -upper.cos() - (upper + elbow).cos() > 1
        return (_wrapped(upper), _wrapped(elbow), *spins), is_up.double() - 1, is_up

    @staticmethod
    def observe(state: Rows) -> Rows:
        return state[0].cos(), state[0].sin(), state[1].cos(), state[1].sin(), state[2], state[3]


def _drive(state: Rows, parameters: Rows, throttle: Tensor, goal: float) -> tuple[Rows, Tensor]:
    (position, velocity), (force, gravity) = state, parameters
    velocity = (velocity + (throttle * force - gravity * (3 * position).cos())).clamp(-0.07, 0.07)
    position = (position + velocity).clamp(-1.2, 0.6)
    velocity = velocity.masked_fill((position == -1.2) & (velocity < 0), 0)
    return (position, velocity), (position >= goal) & (velocity >= 0)


class _CarInValley(Model):
    first_state: ClassVar = {"position": (-0.6, -0.4), "velocity": (0.0, 0.0)}
    observation_bounds = ((-1.2, 0.6), (-0.07, 0.07))


class MountainCar(_CarInValley):
    max_episode_steps = 200
    parameters: ClassVar = {"force": Parameter(0.001, may_be_zero=True), "gravity": Parameter(0.0025, may_be_zero=True)}
    choices = 3

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, float, Tensor]:
        state, arrived = _drive(state, parameters, action[0] - 1, goal=0.5)
        return state, -1.0, arrived


class MountainCarContinuous(_CarInValley):
    max_episode_steps = 999
    parameters: ClassVar = {**MountainCar.parameters, "force": Parameter(0.0015, may_be_zero=True)}
    action_bounds = _within(1)

    @staticmethod
    def advance(state: Rows, parameters: Rows, action: Rows) -> tuple[Rows, Tensor, Tensor]:
        state, arrived = _drive(state, parameters, action[0].clamp(-1, 1), goal=0.45)
        return state, 100 * arrived - 0.1 * action[0].double() ** 2, arrived


MODELS: dict[str, type[Model]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
