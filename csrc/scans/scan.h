// The linear scan behind every return estimator, on contiguous [outer, time, inner] arrays.
#pragma once

#include <cstdint>

namespace torchrl {

struct ScanShape {
  int64_t outer, time, inner;
};

// y[t] = x[t] + c[t] * y[t + 1]. Where c[t] is 0 nothing passes, not even NaN.
template <class T>
void reverse_scan(ScanShape shape, const T* x, const T* c, T* y);

// Its transpose, and so its backward pass: y[t] = x[t] + c[t - 1] * y[t - 1].
template <class T>
void forward_scan(ScanShape shape, const T* x, const T* c, T* y);

template <class T>
struct Transitions {
  const T *reward, *value, *next_value;  // `value` is null for TD(λ)
  const uint8_t *done, *terminated;
};

// With `value`: the GAE advantage and its value target. Without: the TD(λ) return in `target`; `advantage` is scratch.
template <class T>
void lambda_returns(ScanShape shape, Transitions<T> steps, double gamma, double lambda, T* advantage, T* target);

}  // namespace torchrl
