#include "dense/policy.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace torchrl {
namespace {

constexpr int64_t kEnvsPerPass = 64;

}  // namespace

void Policy::step(Envs envs, Tick tick) {
  const int64_t in = mlp_.layers.front().in, out = mlp_.layers.back().out;
  for (int64_t first = envs.begin; first < envs.end; first += kEnvsPerPass) {
    const Batch batch(std::min(kEnvsPerPass, envs.end - first));
    float* const input = workspace((in + mlp_.rows + 3 * out + 3) * batch.stride);
    float* const values = input + in * batch.stride;
    for (const Tap& tap : inputs_)
      to_rows(batch, tap.array + first * tap.width, tap.width, input + tap.first_row * batch.stride);
    mlp_.forward(batch, parameters_, input, values);
    for (const Tap& tap : outputs_)
      from_rows(batch, values + tap.first_row * batch.stride, tap.width, tap.array + first * tap.width);

    int any_nan = 0;
    for (int64_t row = 0; row < out; ++row)
      for (int64_t i = 0; i < batch.size; ++i) any_nan |= std::isnan(values[row * batch.stride + i]);
    if (any_nan) saw_nan_ = true;
    const float* noise = has_noise_ ? reinterpret_cast<const float*>(tick.noise) : nullptr;
    head_->act({batch, first, values, values + mlp_.rows * batch.stride, noise});
  }
}

void Policy::throw_if_failed() {
  if (saw_nan_ && saw_nan_.exchange(false))
    throw std::invalid_argument("The policy's network gave NaN: look for NaN in its parameters and observations.");
}

void GaussianHead::act(HeadRows rows) const {
  const Batch batch = rows.batch;
  const int64_t dims = gaussian.squash.dims, block = dims * batch.stride, first = rows.first_env * dims;
  float *const noise = rows.scratch, *const actions = noise + block, *const scales = actions + block;
  if (rows.noise) to_rows(batch, rows.noise + first, dims, noise);
  gaussian.sample(batch, rows.output, rows.noise ? noise : nullptr, actions, nullptr, scales);
  from_rows(batch, actions, dims, action + first);
  from_rows(batch, scales, dims, scale + first);
  if (!log_prob) return;
  // Of the rounded action, as a loss will compute it later.
  gaussian.score(batch, rows.output, actions, noise, nullptr);
  std::copy_n(noise, batch.size, log_prob + rows.first_env);
}

void DeterministicHead::act(HeadRows rows) const {
  const int64_t dims = squash.dims, first = rows.first_env * dims;
  squash.forward(rows.batch, rows.output, rows.scratch);
  from_rows(rows.batch, rows.scratch, dims, action + first);
  const Perturbation& p = perturbation;
  for (int64_t row = first; rows.noise && row < first + rows.batch.size * dims; row += dims)
    for (int64_t d = 0; d < dims; ++d) {
      const float noisy = action[row + d] + *p.sigma * (p.mean[d] + p.std[d] * rows.noise[row + d]);
      action[row + d] = std::min(std::max(noisy, p.low[d]), p.high[d]);
    }
}

void ChoiceHead::act(HeadRows rows) const {
  const Batch batch = rows.batch;
  float *const noise = rows.scratch, *const index = noise + batch.stride, *const scores = index + batch.stride;
  if (logits && rows.noise) {
    to_rows(batch, rows.noise + rows.first_env, 1, noise);
    choice.sample(batch, rows.output, noise, index);
  } else {
    choice.best(batch, rows.output, index);
  }
  if (score) {
    logits ? choice.score(batch, rows.output, index, scores, nullptr) : choice.pick(batch, rows.output, index, scores);
    std::copy_n(scores, batch.size, score + rows.first_env);
  }
  if (one_hot) std::fill_n(action + rows.first_env * choice.count, batch.size * choice.count, 0);
  for (int64_t i = 0, env = rows.first_env; i < batch.size; ++i, ++env) {
    const bool explores = !logits && rows.noise && rows.noise[env] < *epsilon;
    const float wanted = explores ? rows.noise[envs + env] * choice.count : index[i];
    const int64_t chosen = wanted >= 0 ? std::min<int64_t>(wanted, choice.count - 1) : 0;  // NaN is reported by the stage
    action[one_hot ? env * choice.count + chosen : env] = one_hot ? 1 : chosen;
  }
}

}  // namespace torchrl
