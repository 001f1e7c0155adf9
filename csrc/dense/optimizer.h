// Gradient clipping, Adam and Polyak averaging, in place on torch's own tensors.
#pragma once

#include <cstdint>
#include <vector>

namespace torchrl {

struct AdamSlot {
  float* parameter;
  const float* gradient;
  float *mean, *square, *step;  // torch's exp_avg, exp_avg_sq and step
  int64_t size, group;
};

struct AdamGroup {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;  // AdamW
};

// One step of torch.optim.Adam, after scaling the gradients as clip_grad_norm_ does. `max_norm` 0 means no clipping.
void adam_step(const std::vector<AdamSlot>& slots, const std::vector<AdamGroup>& groups, double max_norm);

struct PolyakPair {
  float* target;
  const float* source;
  int64_t size;
};

// target += tau * (source - target)
void polyak_step(const std::vector<PolyakPair>& pairs, float tau);

}  // namespace torchrl
