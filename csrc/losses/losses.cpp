#include "losses/losses.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace torchrl {
namespace {

// The first member with the smallest value. NaN counts as smallest, so that it shows in the loss.
int64_t smallest_member(Batch batch, const float* value, int64_t members, int64_t i) {
  int64_t best = 0;
  for (int64_t m = 1; m < members; ++m) {
    const float candidate = value[m * batch.stride + i];
    best = (candidate < value[best * batch.stride + i]) | std::isnan(candidate) ? m : best;
  }
  return best;
}

// Unlike std::clamp, this is defined for NaN, which it passes on.
float clamped(float x, float low, float high) { return std::min(std::max(x, low), high); }

struct ValueAndSlope {
  float value, slope;
};

ValueAndSlope measure(Distance distance, float difference) {
  const float size = std::abs(difference);
  if (distance == Distance::l2) return {difference * difference, 2 * difference};
  if (distance == Distance::l1) return {size, float((difference > 0) - (difference < 0))};
  const float inner = std::min(size, 1.f);
  return {inner * (size - 0.5f * inner), clamped(difference, -1, 1)};
}

}  // namespace

void normalise_weights(Batch batch, float* weight, bool given, bool mean) {
  if (!given) std::fill_n(weight, batch.size, 1.f);
  if (!mean) return;
  const float total = std::max(std::accumulate(weight, weight + batch.size, 0.0), 1e-12);
  for (int64_t i = 0; i < batch.size; ++i) weight[i] /= total;
}

void td_target(Batch batch, const float* next_value, int64_t members, const float* log_alpha, const float* log_prob, const float* reward,
               const float* terminated, const float* gamma, const float* steps, float* target) {
  const float alpha = log_alpha ? std::exp(*log_alpha) : 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    float value = next_value[smallest_member(batch, next_value, members, i) * batch.stride + i];
    if (log_alpha) value -= alpha * log_prob[i];
    target[i] = reward[i] + (steps ? std::pow(*gamma, steps[i]) : *gamma) * (terminated[i] != 0 ? 0 : value);
  }
}

void regression(Batch batch, const float* prediction, int64_t members, const float* target, const float* weight,
                  Distance distance, const float* coefficient, const float* old_value, const float* clip_range, float* d_prediction, float* error,
                  bool square_error, double* out) {
  const float scale = coefficient ? *coefficient : 1;
  double total = 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    float largest = 0, summed = 0;
    for (int64_t at = i; at < members * batch.stride; at += batch.stride) {
      ValueAndSlope term = measure(distance, prediction[at] - target[i]);
      if (old_value) {
        const float change = prediction[at] - old_value[i], kept = clamped(change, -*clip_range, *clip_range);
        const float other = measure(distance, old_value[i] + kept - target[i]).value;
        if (kept != change && !(other <= term.value) && !std::isnan(term.value)) term = {other, 0};
      }
      summed += term.value;
      d_prediction[at] = scale * weight[i] * term.slope;
      largest = std::max(largest, std::abs(prediction[at] - target[i]));
    }
    total += weight[i] * summed;
    if (error) error[i] = square_error ? largest * largest : largest;
  }
  *out = scale * total;
}

void maximise_value(Batch batch, const float* value, int64_t members, const float* log_alpha, const float* log_prob, const float* weight,
                      float* d_value, float* d_log_prob, double* out) {
  const float alpha = log_alpha ? std::exp(*log_alpha) : 0;
  double total = 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    const int64_t at = smallest_member(batch, value, members, i) * batch.stride + i;
    for (int64_t m = 0; m < members; ++m) d_value[m * batch.stride + i] = 0;
    d_value[at] = -weight[i];
    total += weight[i] * ((log_alpha ? alpha * log_prob[i] : 0) - value[at]);
    if (log_alpha) d_log_prob[i] = alpha * weight[i];
  }
  *out = total;
}

void temperature_loss(Batch batch, const float* log_alpha, const float* log_prob, const float* target_entropy, const float* weight,
                      float* d_log_alpha, double* out) {
  double slope = 0, entropy = 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    slope -= weight[i] * (log_prob[i] + *target_entropy);
    entropy -= log_prob[i];
  }
  *d_log_alpha = slope;
  out[0] = slope * std::max(*log_alpha, -1e30f);  // a fixed alpha may be 0
  out[1] = std::exp(*log_alpha);
  out[2] = entropy / batch.size;
}

void clipped_surrogate(Batch batch, const float* log_prob, const float* old_log_prob, const float* advantage,
                       bool normalise, const float* epsilon, const float* weight, float* d_log_prob, double* out) {
  double mean = 0, deviation = 1;
  if (normalise && batch.size > 1) {
    mean = std::accumulate(advantage, advantage + batch.size, 0.0) / batch.size;
    double squares = 0;
    for (int64_t i = 0; i < batch.size; ++i) squares += (advantage[i] - mean) * (advantage[i] - mean);
    deviation = std::max(std::sqrt(squares / (batch.size - 1)), 1e-6);
  }
  const float low = std::log1p(std::max(-*epsilon, -1.f)), high = std::log1p(*epsilon), unit = 1 / deviation;
  double total = 0, drift = 0, clipped = 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    const float log_ratio = log_prob[i] - old_log_prob[i], gain = float(advantage[i] - mean) * unit;
    const float kept = gain >= 0 ? std::min(log_ratio, high) : std::max(log_ratio, low);
    const float term = -weight[i] * std::exp(kept) * gain;
    d_log_prob[i] = kept == log_ratio ? term : 0;
    total += term;
    drift -= log_ratio;
    clipped += (log_ratio < low) | (log_ratio > high);
  }
  out[0] = total;
  out[1] = drift / batch.size;
  out[2] = clipped / batch.size;
}

void entropy_bonus(Batch batch, const float* row, float sign, const float* coefficient, const float* weight,
                   float* d_row, double* out) {
  double total = 0, entropy = 0;
  for (int64_t i = 0; i < batch.size; ++i) {
    d_row[i] = -*coefficient * sign * weight[i];
    total += d_row[i] * row[i];
    entropy += sign * row[i];
  }
  out[0] = total;
  out[1] = entropy / batch.size;
}

void smooth_action(Batch batch, float* action, int64_t dims, const float* noise, float deviation, float noise_clip,
                   const float* low, const float* high) {
  for (int64_t d = 0; d < dims; ++d)
    for (int64_t at = d * batch.stride; at < d * batch.stride + batch.size; ++at)
      action[at] = clamped(action[at] + clamped(noise[at] * deviation, -noise_clip, noise_clip), low[d], high[d]);
}

}  // namespace torchrl
