#include "scans/scan.h"

#include "common/isa.h"
#include "common/parallel.h"

#if defined(__clang__) || __GNUC__ >= 12
#define TORCHRL_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TORCHRL_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a != b){__VA_ARGS__})
#endif

#define TORCHRL_KERNELS "scans/scan_kernels.h"
#include "common/each_isa.h"

namespace torchrl {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

// Calls body(offset) for each [time, inner] slab.
template <class Body>
void each_slab(ScanShape shape, Body body) {
  const int64_t slab = shape.time * shape.inner;
  if (slab == 0) return;
  parallel_for(shape.outer, std::max<int64_t>(1, kElementsPerTask / slab), [&](int64_t begin, int64_t end) {
    for (int64_t outer = begin; outer < end; ++outer) body(outer * slab);
  });
}

}  // namespace

template <class T>
void reverse_scan(ScanShape shape, const T* x, const T* c, T* y) {
  each_slab(shape, [&](int64_t at) { TORCHRL_DISPATCH(reverse_slab(shape.time, shape.inner, x + at, c + at, y + at)); });
}

template <class T>
void forward_scan(ScanShape shape, const T* x, const T* c, T* y) {
  each_slab(shape, [&](int64_t at) { TORCHRL_DISPATCH(forward_slab(shape.time, shape.inner, x + at, c + at, y + at)); });
}

template <class T>
void lambda_returns(ScanShape shape, Transitions<T> all, double gamma, double lambda, T* advantage, T* target) {
  each_slab(shape, [&](int64_t at) {
    const Transitions<T> steps{all.reward + at, all.value ? all.value + at : nullptr, all.next_value + at,
                               all.done + at, all.terminated + at};
    const T discount = gamma, decay = gamma * lambda;
    if (all.value)
      TORCHRL_DISPATCH(gae_slab(shape.time, shape.inner, steps, discount, decay, advantage + at, target + at));
    else
      TORCHRL_DISPATCH(td_lambda_slab(shape.time, shape.inner, steps, discount, decay, advantage + at, target + at));
  });
}

#define TORCHRL_INSTANTIATE(T)                                   \
  template void reverse_scan(ScanShape, const T*, const T*, T*); \
  template void forward_scan(ScanShape, const T*, const T*, T*); \
  template void lambda_returns(ScanShape, Transitions<T>, double, double, T*, T*);
TORCHRL_INSTANTIATE(float)
TORCHRL_INSTANTIATE(double)

}  // namespace torchrl
