// Compiled once for each instruction set by optimizer.cpp. The compiler vectorises these loops.

inline double sum_of_squares(const float* x, int64_t size) {
  float lanes[16] = {};
  int64_t i = 0;
  for (; i + 16 <= size; i += 16)
    for (int lane = 0; lane < 16; ++lane) lanes[lane] += x[i + lane] * x[i + lane];
  double total = 0;
  for (; i < size; ++i) total += x[i] * x[i];
  for (const float lane : lanes) total += lane;
  return total;
}

inline void adam(float* __restrict parameter, const float* __restrict gradient, float* __restrict mean,
                 float* __restrict square, int64_t size, AdamFactors f) {
  for (int64_t i = 0; i < size; ++i) {
    const float g = gradient[i] * f.clip + f.coupled_decay * parameter[i];
    mean[i] += f.mean_rate * (g - mean[i]);
    square[i] = square[i] * f.beta2 + f.square_rate * g * g;
    parameter[i] = parameter[i] * f.shrink - f.step_size * mean[i] / (__builtin_sqrtf(square[i]) * f.unbias + f.eps);
  }
}

// As torch.lerp does it, which is exact at both ends.
inline void lerp(float* __restrict target, const float* __restrict source, int64_t size, float tau) {
  if (tau < 0.5f)
    for (int64_t i = 0; i < size; ++i) target[i] += tau * (source[i] - target[i]);
  else
    for (int64_t i = 0; i < size; ++i) target[i] = source[i] - (1 - tau) * (source[i] - target[i]);
}
