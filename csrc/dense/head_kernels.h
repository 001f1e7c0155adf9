// Compiled once for each instruction set by heads.cpp. `i` is a column, and `at` an element of a block of rows.
#include "common/simd.h"

constexpr float kLogRootTwoPi = 0.91893853320f, kLogFour = 1.38629436112f;

inline Vec squashed(const Squash& s, int64_t d, Vec raw) {
  return s.centre ? clamp(tanh(raw), -s.edge, s.edge) * s.half_range[d] + s.centre[d] : raw;
}

inline Vec squash_slope(const Squash& s, int64_t d, Vec raw) {
  if (!s.centre) return splat(1);
  const Vec t = tanh(raw);
  return abs(t) > s.edge ? Vec{} : (1.f - t * t) * s.half_range[d];
}

inline Vec unsquashed(const Squash& s, int64_t d, Vec action) {
  constexpr float kEdge = 1 - 1e-6f;
  return s.centre ? atanh(clamp((action - s.centre[d]) / s.half_range[d], -kEdge, kEdge)) : action;
}

inline Vec summed_over_members(const float* rows, int64_t members, int64_t block, int64_t at) {
  Vec total = {};
  for (int64_t member = 0; rows && member < members; ++member) total += load(rows + member * block + at);
  return total;
}

inline void squash_forward(const Squash& s, Batch b, const float* raw, float* action) {
  for (int64_t d = 0; d < s.dims; ++d)
    for (int64_t at = d * b.stride; at < d * b.stride + b.size; at += kLanes)
      store(action + at, squashed(s, d, load(raw + at)));
}

inline void squash_backward(const Squash& s, Batch b, const float* raw, const float* d_action, int64_t members,
                            float* d_raw) {
  for (int64_t d = 0; d < s.dims; ++d)
    for (int64_t at = d * b.stride; at < d * b.stride + b.size; at += kLanes)
      store(d_raw + at, summed_over_members(d_action, members, s.dims * b.stride, at) * squash_slope(s, d, load(raw + at)));
}

// One dimension of a vector of Gaussians.
struct Normal {
  Vec loc, unmapped, unfloored, scale;

  Normal(const Gaussian& g, Batch b, const float* output, int64_t d, int64_t at) : loc(load(output + at)) {
    unmapped = g.free_scale ? splat(g.free_scale[d]) : load(output + g.squash.dims * b.stride + at);
    unfloored = g.softplus ? softplus(unmapped + g.shift) + g.offset : exp(unmapped);
    scale = at_least(unfloored, g.floor);
  }

  // Of the squashed value, where raw = loc + scale * standard.
  Vec log_density(const Squash& s, int64_t d, Vec raw, Vec standard) const {
    const Vec gaussian = -0.5f * standard * standard - kLogRootTwoPi;
    if (!s.centre) return gaussian - log(scale);
    return gaussian - log(scale * s.half_range[d]) + 2.f * (raw + softplus(-2.f * raw)) - kLogFour;
  }

  void add_gradients(const Gaussian& g, Batch b, int64_t d, int64_t at, Vec d_loc, Vec d_scale, float* d_output,
                     float* d_free_scale) const {
    const Vec slope = g.softplus ? sigmoid(unmapped + g.shift) : unfloored;
    const Vec d_unmapped = unfloored < g.floor ? Vec{} : d_scale * slope;
    store(d_output + at, load(d_output + at) + d_loc);
    if (g.free_scale) return void(d_free_scale[d] += sum(d_unmapped));
    float* const below = d_output + g.squash.dims * b.stride + at;
    store(below, load(below) + d_unmapped);
  }
};

inline void gaussian_sample(const Gaussian& g, Batch b, const float* output, const float* noise, float* action,
                            float* log_prob, float* scale) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    Vec total = {};
    for (int64_t d = 0, at = i; d < g.squash.dims; ++d, at += b.stride) {
      const Normal normal(g, b, output, d, at);
      const Vec standard = noise ? load(noise + at) : Vec{}, raw = noise ? normal.loc + normal.scale * standard : normal.loc;
      store(action + at, squashed(g.squash, d, raw));
      if (scale) store(scale + at, normal.scale);
      if (log_prob) total += normal.log_density(g.squash, d, raw, standard);
    }
    if (log_prob) store(log_prob + i, total);
  }
}

inline void gaussian_sample_backward(const Gaussian& g, Batch b, const float* output, const float* noise,
                                     const float* d_action, int64_t members, const float* d_log_prob, float* d_output,
                                     float* d_free_scale) {
  for (int64_t i = 0; i < b.size; i += kLanes)
    for (int64_t d = 0, at = i; d < g.squash.dims; ++d, at += b.stride) {
      const Normal normal(g, b, output, d, at);
      const Vec standard = load(noise + at), raw = normal.loc + normal.scale * standard, d_density = load(d_log_prob + i);
      Vec d_raw = summed_over_members(d_action, members, g.squash.dims * b.stride, at) * squash_slope(g.squash, d, raw);
      if (g.squash.centre) d_raw += d_density * 2.f * tanh(raw);
      normal.add_gradients(g, b, d, at, d_raw, d_raw * standard - d_density / normal.scale, d_output, d_free_scale);
    }
}

inline void gaussian_score(const Gaussian& g, Batch b, const float* output, const float* action, float* log_prob,
                           float* entropy) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    Vec total = {}, total_entropy = {};
    for (int64_t d = 0, at = i; d < g.squash.dims; ++d, at += b.stride) {
      const Normal normal(g, b, output, d, at);
      const Vec raw = unsquashed(g.squash, d, load(action + at));
      total += normal.log_density(g.squash, d, raw, (raw - normal.loc) / normal.scale);
      if (entropy) total_entropy += log(normal.scale) + (0.5f + kLogRootTwoPi);
    }
    store(log_prob + i, total);
    if (entropy) store(entropy + i, total_entropy);
  }
}

inline void gaussian_score_backward(const Gaussian& g, Batch b, const float* output, const float* action,
                                    const float* d_log_prob, const float* d_entropy, float* d_output,
                                    float* d_free_scale) {
  for (int64_t i = 0; i < b.size; i += kLanes)
    for (int64_t d = 0, at = i; d < g.squash.dims; ++d, at += b.stride) {
      const Normal normal(g, b, output, d, at);
      const Vec standard = (unsquashed(g.squash, d, load(action + at)) - normal.loc) / normal.scale;
      const Vec d_density = load(d_log_prob + i), d_loc = d_density * standard;
      const Vec d_scale = d_loc * standard - d_density + (d_entropy ? load(d_entropy + i) : Vec{});
      normal.add_gradients(g, b, d, at, d_loc / normal.scale, d_scale / normal.scale, d_output, d_free_scale);
    }
}

inline void choice_best(int64_t count, Batch b, const float* values, float* index) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    Vec best = load(values + i), where = {};
    for (int64_t k = 1; k < count; ++k) {
      const Vec value = load(values + k * b.stride + i);
      const auto wins = (value > best) | ((value != value) & (best == best));  // NaN wins, as in torch, and so shows
      best = wins ? value : best;
      where = wins ? splat(k) : where;
    }
    store(index + i, where);
  }
}

inline void choice_only(int64_t count, Batch b, const float* one_hot, float* index) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    Vec marked = {}, where = {};
    for (int64_t k = 0; k < count; ++k) {
      const auto is_marked = load(one_hot + k * b.stride + i) != 0.f;
      marked += is_marked ? splat(1) : Vec{};
      where = is_marked ? splat(k) : where;
    }
    store(index + i, marked == 1.f ? where : splat(-1));
  }
}

// An index that is none of the choices gives NaN, so it cannot pass unnoticed.
inline Vec picked_at(int64_t count, Batch b, const float* values, Vec index) {
  Vec picked = splat(NAN);
  for (int64_t k = 0; k < count; ++k) picked = index == float(k) ? load(values + k * b.stride) : picked;
  return picked;
}

inline void choice_pick(int64_t count, Batch b, const float* values, const float* index, float* picked) {
  for (int64_t i = 0; i < b.size; i += kLanes) store(picked + i, picked_at(count, b, values + i, load(index + i)));
}

inline void choice_pick_backward(int64_t count, Batch b, const float* index, const float* d_picked, float* d_values) {
  for (int64_t k = 0; k < count; ++k)
    for (int64_t i = 0; i < b.size; i += kLanes)
      store(d_values + k * b.stride + i, load(index + i) == float(k) ? load(d_picked + i) : Vec{});
}

inline Vec log_sum_exp(int64_t count, Batch b, const float* logits) {
  Vec largest = load(logits), total = {};
  for (int64_t k = 1; k < count; ++k) largest = load(logits + k * b.stride) > largest ? load(logits + k * b.stride) : largest;
  for (int64_t k = 0; k < count; ++k) total += exp(load(logits + k * b.stride) - largest);
  return largest + log(total);
}

inline void choice_sample(int64_t count, Batch b, const float* logits, const float* noise, float* index) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    const Vec normaliser = log_sum_exp(count, b, logits + i), share = load(noise + i);
    Vec running = {}, chosen = normaliser - normaliser;
    for (int64_t k = 0; k < count; ++k) {
      const Vec probability = exp(load(logits + k * b.stride + i) - normaliser);
      chosen = (running <= share) & (probability > 0.f) ? splat(k) : chosen;
      running += probability;
    }
    store(index + i, chosen);
  }
}

inline void choice_score(int64_t count, Batch b, const float* logits, const float* index, float* log_prob,
                         float* entropy) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    const Vec normaliser = log_sum_exp(count, b, logits + i);
    store(log_prob + i, picked_at(count, b, logits + i, load(index + i)) - normaliser);
    if (!entropy) continue;
    Vec total = {};
    for (int64_t k = 0; k < count; ++k) {
      const Vec log_p = at_least(load(logits + k * b.stride + i) - normaliser, -1e30f);
      total -= exp(log_p) * log_p;
    }
    store(entropy + i, total);
  }
}

inline void choice_score_backward(int64_t count, Batch b, const float* logits, const float* index, const float* entropy,
                                  const float* d_log_prob, const float* d_entropy, float* d_logits) {
  for (int64_t i = 0; i < b.size; i += kLanes) {
    const Vec normaliser = log_sum_exp(count, b, logits + i);
    for (int64_t k = 0, at = i; k < count; ++k, at += b.stride) {
      const Vec log_p = at_least(load(logits + at) - normaliser, -1e30f), p = exp(log_p);
      Vec gradient = load(d_log_prob + i) * ((load(index + i) == float(k) ? splat(1) : Vec{}) - p);
      if (d_entropy) gradient -= load(d_entropy + i) * p * (log_p + load(entropy + i));
      store(d_logits + at, gradient);
    }
  }
}
