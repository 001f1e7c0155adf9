// A car in a valley that must swing to reach the hilltop (Moore 1990), with three actions or a continuous one.
#pragma once

#include "envs/physics.h"

namespace torchrl::envs {

struct CarInValley {
  static constexpr int kStates = 2, kParameters = 2, kObservations = 2, kActions = 1;

  // `throttle` is in [-1, 1]. Returns whether the car has arrived.
  TORCHRL_PHYSICS static bool drive(double* state, const double* parameters, double throttle, double goal) {
    constexpr double wall = -1.2, end = 0.6, max_speed = 0.07;
    const double force = parameters[0], gravity = parameters[1];
    const double acceleration = throttle * force - gravity * sin_cos(3 * state[0]).cos;
    const double velocity = clamp(state[1] + acceleration, -max_speed, max_speed);
    state[0] = clamp(state[0] + velocity, wall, end);
    state[1] = (state[0] == wall) & (velocity < 0) ? 0 : velocity;
    return (state[0] >= goal) & (velocity >= 0);
  }

  TORCHRL_PHYSICS static void observe(const double* state, double* observation) {
    observation[0] = state[0], observation[1] = state[1];
  }
};

struct MountainCar : CarInValley {
  static constexpr int kChoices = 3;

  TORCHRL_PHYSICS static Outcome advance(double* state, const double* parameters, const float* action) {
    return {-1, drive(state, parameters, action[0] - 1.0, 0.5)};
  }
};

struct MountainCarContinuous : CarInValley {
  static constexpr int kChoices = 0;

  TORCHRL_PHYSICS static Outcome advance(double* state, const double* parameters, const float* action) {
    const bool arrived = drive(state, parameters, clamp(action[0], -1, 1), 0.45);
    return {(arrived ? 100. : 0.) - 0.1 * square(action[0]), arrived};  // the action is paid for before it is clamped
  }
};

}  // namespace torchrl::envs
