// Loss heads: each takes rows of a batch (dense/matrix.h), writes a term's value to `out`, and gives its gradient.
//
// `weight` is a row that sums to 1 for a mean. Nothing here writes to the padding of a row, so gradients stay 0 there.
#pragma once

#include "dense/matrix.h"

namespace torchrl {

// Turns importance weights into `weight`, in place. Without `given`, all samples weigh the same.
void normalise_weights(Batch batch, float* weight, bool given, bool mean);

// target = reward + gamma^steps * (min over members of next_value - alpha * log_prob), or the reward when terminated.
// `gamma` and `log_alpha` are one value each. `log_alpha` and `steps` may be null.
void td_target(Batch batch, const float* next_value, int64_t members, const float* log_alpha, const float* log_prob, const float* reward,
               const float* terminated, const float* gamma, const float* steps, float* target);

enum class Distance { l1, l2, smooth_l1 };

// The distance of each member's row from `target`, summed over members, times `coefficient` (one value, or null).
// With `old_value`, the prediction clipped to within `clip_range` of it counts instead, where that is worse.
// `error` gets the largest absolute difference, or its square.
void regression(Batch batch, const float* prediction, int64_t members, const float* target, const float* weight,
                  Distance distance, const float* coefficient, const float* old_value, const float* clip_range, float* d_prediction, float* error,
                  bool square_error, double* out);

// The actor's term: alpha * log_prob less the smallest member's value. `d_log_prob` is written only with `log_alpha`.
void maximise_value(Batch batch, const float* value, int64_t members, const float* log_alpha, const float* log_prob, const float* weight,
                      float* d_value, float* d_log_prob, double* out);

// The temperature's term. `out` gets it, alpha and the entropy.
void temperature_loss(Batch batch, const float* log_alpha, const float* log_prob, const float* target_entropy, const float* weight,
                      float* d_log_alpha, double* out);

// PPO's clipped surrogate. `out` gets the term, the approximate KL and the share of clipped ratios.
void clipped_surrogate(Batch batch, const float* log_prob, const float* old_log_prob, const float* advantage,
                       bool normalise, const float* epsilon, const float* weight, float* d_log_prob, double* out);

// The entropy bonus of `sign * row`: a sampled log-probability has sign -1. `out` gets the term and the mean entropy.
void entropy_bonus(Batch batch, const float* row, float sign, const float* coefficient, const float* weight,
                   float* d_row, double* out);

// TD3's target smoothing, in place on `dims` rows. `low` and `high` hold `dims` values.
void smooth_action(Batch batch, float* action, int64_t dims, const float* noise, float deviation, float noise_clip,
                   const float* low, const float* high);

}  // namespace torchrl
