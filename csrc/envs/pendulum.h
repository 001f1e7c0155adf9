// A rod on a motor too weak to lift it in one go. The angle is 0 when it stands upright.
#pragma once

#include "envs/physics.h"

namespace torchrl::envs {

struct Pendulum {
  static constexpr int kStates = 2, kParameters = 3, kObservations = 3, kChoices = 0, kActions = 1;

  TORCHRL_PHYSICS static Outcome advance(double* state, const double* parameters, const float* action) {
    constexpr double dt = 0.05, max_torque = 2, max_spin = 8;
    const double gravity = parameters[0], mass = parameters[1], length = parameters[2];
    const double angle = state[0], spin = state[1];

    // The terms of the torque are float32, as in Gymnasium. Their rounding would otherwise grow over an episode.
    const float torque = clamp(action[0], -max_torque, max_torque);
    const float drive = static_cast<float>(3 / (mass * square(length))) * torque, effort = 0.001f * (torque * torque);
    state[1] = clamp(spin + (3 * gravity / (2 * length) * sin_cos(angle).sin + drive) * dt, -max_spin, max_spin);
    state[0] = angle + state[1] * dt;
    return {-(square(wrap(angle)) + 0.1 * square(spin) + effort), false};
  }

  TORCHRL_PHYSICS static void observe(const double* state, double* observation) {
    const auto [sin, cos] = sin_cos(state[0]);
    observation[0] = cos, observation[1] = sin, observation[2] = state[1];
  }
};

}  // namespace torchrl::envs
