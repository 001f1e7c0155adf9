// A vector of floats and its maths, for one instruction set. Kernel files include this inside their namespace.
// The functions agree with libm to a few units in the last place, and pass NaN on.

constexpr int kLanes = TORCHRL_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }
inline Vec splat(float value) { return value - Vec{}; }
inline int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

inline Vec fma(Vec a, Vec b, Vec c) {
#if TORCHRL_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif TORCHRL_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

typedef float Four __attribute__((vector_size(16)));

inline Four fold(Vec value) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  for (int half = kLanes / 8; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  return parts[0];
}

inline float sum(Vec value) {
  const Four x = fold(value);
  return (x[0] + x[1]) + (x[2] + x[3]);
}

// The sums of four vectors at once, in the same order of addition as `sum`.
inline Four sums(Vec a, Vec b, Vec c, Vec d) {
  const Four w = fold(a), x = fold(b), y = fold(c), z = fold(d);
  const Four wx = Four{w[0], w[2], x[0], x[2]} + Four{w[1], w[3], x[1], x[3]};
  const Four yz = Four{y[0], y[2], z[0], z[2]} + Four{y[1], y[3], z[1], z[3]};
  return Four{wx[0], wx[2], yz[0], yz[2]} + Four{wx[1], wx[3], yz[1], yz[3]};
}

// Picks lanes, counting through `a` and then `b`.
template <size_t... Source>
inline Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t(Source)...});
#endif
}

template <int From, size_t... Lane>
inline Vec interleave(Vec a, Vec b, std::index_sequence<Lane...>) {
  return shuffle<(From + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Transposes kLanes x kLanes floats.
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  constexpr auto kEach = std::make_index_sequence<kLanes>();
  Vec rows[kLanes], mixed[kLanes];
  TORCHRL_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  TORCHRL_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    TORCHRL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEach);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEach);
    }
    TORCHRL_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  TORCHRL_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

inline Vec at_least(Vec x, float low) { return splat(low) > x ? splat(low) : x; }
inline Vec at_most(Vec x, float high) { return splat(high) < x ? splat(high) : x; }
inline Vec clamp(Vec x, float low, float high) { return at_most(at_least(x, low), high); }
inline Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// Splits e^x into power * (1 + rest), where `power` is a power of two.
inline Vec exp_rest(Vec x, Vec& power) {
  constexpr float kRounder = 12582912.f + 127;  // adding 1.5 * 2^23 rounds to an integer, and 127 is the exponent's bias
  const Vec shifted = fma(x, splat(1.44269504089f), splat(kRounder)), n = shifted - kRounder;
  power = (Vec)((Bits)shifted << 23);
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // ln 2 in two parts
  Vec series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) series = fma(series, r, splat(term));
  return fma(series * r, r, r);
}

inline Vec exp(Vec x) {
  Vec power;
  const Vec rest = exp_rest(clamp(x, -87.f, 88.f), power);
  return x > 88.f ? splat(INFINITY) : x < -87.f ? Vec{} : fma(power, rest, power);
}

// For x up to 88.
inline Vec expm1(Vec x) {
  Vec power;
  const Vec rest = exp_rest(at_least(x, -87.f), power);
  return fma(power, rest, power - 1.f);
}

inline Vec tanh(Vec x) {
  const Vec e = expm1(2.f * at_most(x, 10.f));
  return e / (e + 2.f);
}

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// For x that is not negative.
inline Vec log(Vec x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;  // x = m * 2^e with m between √½ and √2
  const Bits offset = (Bits)x - kRootHalf;
  const Vec m = (Vec)((offset & 0x007fffff) + kRootHalf), e = __builtin_convertvector((Ints)offset >> 23, Vec);
  const Vec s = (m - 1.f) / (m + 1.f), s2 = s * s;
  Vec series = splat(2.f / 9);
  for (const float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, s2, splat(term));
  return x == 0.f ? splat(-INFINITY) : x < INFINITY ? fma(e, splat(0.69314718056f), series * s) : x;
}

inline Vec log1p(Vec x) {
  const Vec rounded = 1.f + x;
  return log(rounded) + (x - (rounded - 1.f)) / rounded;
}

inline Vec softplus(Vec x) { return at_least(x, 0.f) + log1p(exp(-abs(x))); }
inline Vec atanh(Vec x) { return 0.5f * (log1p(x) - log1p(-x)); }
