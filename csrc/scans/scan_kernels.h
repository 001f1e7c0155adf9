// Compiled once for each instruction set by scan.cpp.

template <class T>
struct Quad {
  typedef T type __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
};

template <class V>
inline V gated(V c, V y) {
  return c != V{} ? c * y : V{};
}

// Four steps at a time: their affine maps are composed inside the vector, which leaves one dependent operation.
template <class T>
void scan_row(int64_t time, const T* x, const T* c, T* y) {
  using V = typename Quad<T>::type;
  T carry = 0;
  int64_t t = time;
  for (; t % 4 != 0; --t) y[t - 1] = carry = x[t - 1] + (t < time ? gated(c[t - 1], carry) : 0);
  V later = {carry, carry, carry, carry};
  for (; t > 0; t -= 4) {
    V sum = *reinterpret_cast<const V*>(x + t - 4), scale = *reinterpret_cast<const V*>(c + t - 4);
    if (t == time) scale[3] = 0;
    sum += gated(scale, TORCHRL_SHUFFLE(sum, V{}, 1, 2, 3, 4));
    scale = gated(scale, TORCHRL_SHUFFLE(scale, V{} + 1, 1, 2, 3, 4));
    sum += gated(scale, TORCHRL_SHUFFLE(sum, V{}, 2, 3, 4, 5));
    scale = gated(scale, TORCHRL_SHUFFLE(scale, V{} + 1, 2, 3, 4, 5));
    sum += gated(scale, later);
    *reinterpret_cast<V*>(y + t - 4) = sum;
    later = TORCHRL_SHUFFLE(sum, sum, 0, 0, 0, 0);
  }
}

// One [time, inner] slab. `y` may be `x`.
template <class T>
void reverse_slab(int64_t time, int64_t inner, const T* x, const T* c, T* y) {
  if (inner == 1) return scan_row(time, x, c, y);
  for (int64_t i = (time - 1) * inner; i < time * inner; ++i) y[i] = x[i];
  for (int64_t t = time - 2; t >= 0; --t) {
    const int64_t at = t * inner;
    for (int64_t i = at; i < at + inner; ++i) y[i] = x[i] + gated(c[i], y[i + inner]);
  }
}

template <class T>
void forward_slab(int64_t time, int64_t inner, const T* x, const T* c, T* y) {
  for (int64_t i = 0; i < inner; ++i) y[i] = x[i];
  for (int64_t t = 1; t < time; ++t)
    for (int64_t i = t * inner; i < (t + 1) * inner; ++i) y[i] = x[i] + gated(c[i - inner], y[i - inner]);
}

// The scan's terms are staged in the outputs, where they are still in cache when the scan reads them.
template <class T>
void gae_slab(int64_t time, int64_t inner, Transitions<T> steps, T gamma, T decay, T* __restrict advantage,
              T* __restrict target) {
  const int64_t count = time * inner;
  for (int64_t i = 0; i < count; ++i) {
    const T next = steps.next_value[i];
    advantage[i] = steps.reward[i] + gamma * (steps.terminated[i] ? 0 : next) - steps.value[i];
    target[i] = (steps.done[i] | steps.terminated[i]) ? 0 : decay;
  }
  reverse_slab(time, inner, advantage, target, advantage);
  for (int64_t i = 0; i < count; ++i) target[i] = advantage[i] + steps.value[i];
}

template <class T>
void td_lambda_slab(int64_t time, int64_t inner, Transitions<T> steps, T gamma, T decay, T* __restrict scale,
                    T* __restrict target) {
  const int64_t count = time * inner;
  for (int64_t i = 0; i < count; ++i) scale[i] = (steps.done[i] | steps.terminated[i]) ? 0 : decay;
  for (int64_t i = count - inner; i < count; ++i) scale[i] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T next = steps.next_value[i];
    target[i] = steps.reward[i] + (gamma - scale[i]) * (steps.terminated[i] ? 0 : next);
  }
  reverse_slab(time, inner, target, scale, target);
}
