#include "dense/heads.h"

#include <cmath>
#include <cstring>
#include <initializer_list>

#include "common/isa.h"

#define TORCHRL_KERNELS "dense/head_kernels.h"
#include "common/each_isa.h"

namespace torchrl {

using In = const float*;

void Squash::forward(Batch batch, In raw, float* action) const {
  TORCHRL_DISPATCH(squash_forward(*this, batch, raw, action));
}

void Squash::backward(Batch batch, In raw, In d_action, int64_t members, float* d_raw) const {
  TORCHRL_DISPATCH(squash_backward(*this, batch, raw, d_action, members, d_raw));
}

void Gaussian::sample(Batch batch, In output, In noise, float* action, float* log_prob, float* scale) const {
  TORCHRL_DISPATCH(gaussian_sample(*this, batch, output, noise, action, log_prob, scale));
}

void Gaussian::sample_backward(Batch batch, In output, In noise, In d_action, int64_t members, In d_log_prob,
                               float* d_output, float* d_free_scale) const {
  TORCHRL_DISPATCH(
      gaussian_sample_backward(*this, batch, output, noise, d_action, members, d_log_prob, d_output, d_free_scale));
}

void Gaussian::score(Batch batch, In output, In action, float* log_prob, float* entropy) const {
  TORCHRL_DISPATCH(gaussian_score(*this, batch, output, action, log_prob, entropy));
}

void Gaussian::score_backward(Batch batch, In output, In action, In d_log_prob, In d_entropy, float* d_output,
                              float* d_free_scale) const {
  TORCHRL_DISPATCH(gaussian_score_backward(*this, batch, output, action, d_log_prob, d_entropy, d_output, d_free_scale));
}

void Choice::best(Batch batch, In values, float* index) const {
  TORCHRL_DISPATCH(choice_best(count, batch, values, index));
}

void Choice::only(Batch batch, In one_hot, float* index) const {
  TORCHRL_DISPATCH(choice_only(count, batch, one_hot, index));
}

void Choice::pick(Batch batch, In values, In index, float* picked) const {
  TORCHRL_DISPATCH(choice_pick(count, batch, values, index, picked));
}

void Choice::pick_backward(Batch batch, In index, In d_picked, float* d_values) const {
  TORCHRL_DISPATCH(choice_pick_backward(count, batch, index, d_picked, d_values));
}

void Choice::sample(Batch batch, In logits, In noise, float* index) const {
  TORCHRL_DISPATCH(choice_sample(count, batch, logits, noise, index));
}

void Choice::score(Batch batch, In logits, In index, float* log_prob, float* entropy) const {
  TORCHRL_DISPATCH(choice_score(count, batch, logits, index, log_prob, entropy));
}

void Choice::score_backward(Batch batch, In logits, In index, In entropy, In d_log_prob, In d_entropy,
                            float* d_logits) const {
  TORCHRL_DISPATCH(choice_score_backward(count, batch, logits, index, entropy, d_log_prob, d_entropy, d_logits));
}

}  // namespace torchrl
