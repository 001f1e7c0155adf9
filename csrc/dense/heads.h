// Distribution heads: from a network's output rows to actions and log-probabilities, and back.
// Every pointer is to feature-major rows of the batch (dense/matrix.h), unless it says otherwise.
#pragma once

#include "dense/matrix.h"

namespace torchrl {

// Maps an unbounded value to an action: tanh, clamped to ±edge and stretched to the bounds. Without bounds, nothing.
struct Squash {
  int64_t dims;
  const float *centre, *half_range;  // `dims` values each, or null
  float edge;

  void forward(Batch batch, const float* raw, float* action) const;
  // `d_action` has `members` blocks of rows, which are summed.
  void backward(Batch batch, const float* raw, const float* d_action, int64_t members, float* d_raw) const;
};

// A diagonal Gaussian, then `squash`. The output holds the means, and below them what the deviations are mapped from,
// unless that is `free_scale`, one parameter for each dimension.
struct Gaussian {
  Squash squash;
  const float* free_scale;
  bool softplus;  // deviation = max(softplus(x + shift) + offset, floor); otherwise max(exp(x), floor)
  float shift, offset, floor;

  // Null `noise` gives the squashed mean. `log_prob` and `scale` may be null.
  void sample(Batch batch, const float* output, const float* noise, float* action, float* log_prob, float* scale) const;
  // Adds to `d_output` and `d_free_scale`. `d_action` may be null.
  void sample_backward(Batch batch, const float* output, const float* noise, const float* d_action, int64_t members,
                       const float* d_log_prob, float* d_output, float* d_free_scale) const;

  // The log-probability of given actions, and the entropy before squashing (which may be null).
  void score(Batch batch, const float* output, const float* action, float* log_prob, float* entropy) const;
  // Adds to `d_output` and `d_free_scale`. `d_entropy` may be null.
  void score_backward(Batch batch, const float* output, const float* action, const float* d_log_prob,
                      const float* d_entropy, float* d_output, float* d_free_scale) const;
};

// One of `count` choices. An index is a float in one row.
struct Choice {
  int64_t count;

  // The first of the largest values.
  void best(Batch batch, const float* values, float* index) const;
  // The one value that is not zero, or else -1.
  void only(Batch batch, const float* one_hot, float* index) const;
  void pick(Batch batch, const float* values, const float* index, float* picked) const;
  void pick_backward(Batch batch, const float* index, const float* d_picked, float* d_values) const;

  // Draws from softmax(logits), given uniform noise.
  void sample(Batch batch, const float* logits, const float* noise, float* index) const;
  void score(Batch batch, const float* logits, const float* index, float* log_prob, float* entropy) const;
  // `d_entropy` may be null.
  void score_backward(Batch batch, const float* logits, const float* index, const float* entropy,
                      const float* d_log_prob, const float* d_entropy, float* d_logits) const;
};

}  // namespace torchrl
