// Two hanging links with a motor between them (Sutton and Barto 1998, section 11.3), by one Runge-Kutta step.
#pragma once

#include "envs/physics.h"

namespace torchrl::envs {

struct Acrobot {
  static constexpr int kStates = 4, kParameters = 7, kObservations = 6, kChoices = 3, kActions = 1;

  // The rate of change at `state + dt * direction`.
  TORCHRL_PHYSICS static void slope(const double* state, double dt, const double* direction, const double* parameters,
                                    double torque, double* rate) {
    constexpr double gravity = 9.8;
    const double mass_1 = parameters[0], mass_2 = parameters[1], length_1 = parameters[2];
    const double center_1 = parameters[3], center_2 = parameters[4], inertia = parameters[5];
    const SinCos upper = sin_cos(state[0] + dt * direction[0]), elbow = sin_cos(state[1] + dt * direction[1]);
    const double spin_1 = state[2] + dt * direction[2], spin_2 = state[3] + dt * direction[3];

    // The mass matrix [[a, b], [b, c]] times the accelerations equals the two forces.
    const double coupling = mass_2 * length_1 * center_2;
    const double c = mass_2 * square(center_2) + inertia, b = c + coupling * elbow.cos;
    const double a = mass_1 * square(center_1) + mass_2 * square(length_1) + inertia + b + coupling * elbow.cos;
    const double weight_2 = mass_2 * center_2 * gravity * (upper.sin * elbow.cos + upper.cos * elbow.sin);
    const double weight_1 = (mass_1 * center_1 + mass_2 * length_1) * gravity * upper.sin + weight_2;
    const double force_1 = coupling * elbow.sin * spin_2 * (spin_2 + 2 * spin_1) - weight_1;
    const double force_2 = torque - coupling * elbow.sin * square(spin_1) - weight_2;
    const double per_determinant = 1 / (a * c - b * b);
    rate[0] = spin_1;
    rate[1] = spin_2;
    rate[2] = (c * force_1 - b * force_2) * per_determinant;
    rate[3] = (a * force_2 - b * force_1) * per_determinant;
  }

  TORCHRL_PHYSICS static Outcome advance(double* state, const double* parameters, const float* action) {
    constexpr double dt = 0.2;
    const double torque = parameters[6] * (action[0] - 1.0);
    double k1[4], k2[4], k3[4], k4[4];
    slope(state, 0, state, parameters, torque, k1);
    slope(state, dt / 2, k1, parameters, torque, k2);
    slope(state, dt / 2, k2, parameters, torque, k3);
    slope(state, dt, k3, parameters, torque, k4);
    for (int i = 0; i < kStates; ++i) state[i] += dt / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]);
    state[0] = wrap(state[0]);
    state[1] = wrap(state[1]);
    state[2] = clamp(state[2], -4 * kPi, 4 * kPi);
    state[3] = clamp(state[3], -9 * kPi, 9 * kPi);
    const bool is_up = -sin_cos(state[0]).cos - sin_cos(state[0] + state[1]).cos > 1;
    return {is_up ? 0. : -1., is_up};
  }

  TORCHRL_PHYSICS static void observe(const double* state, double* observation) {
    const SinCos upper = sin_cos(state[0]), elbow = sin_cos(state[1]);
    observation[0] = upper.cos, observation[1] = upper.sin, observation[2] = elbow.cos, observation[3] = elbow.sin;
    observation[4] = state[2], observation[5] = state[3];
  }
};

}  // namespace torchrl::envs
