#include "stepping/loop.h"

#include <stdexcept>

#include "common/isa.h"
#include "common/parallel.h"
#include "rows/rows.h"

namespace torchrl {
namespace {

// With fewer frames than this, waking a thread costs more than it saves.
constexpr int64_t kMinThreadedFrames = 256;

// A block of envs runs through all its steps while its state is in cache. Its size does not depend on the threads.
// Large blocks share no cache line with their neighbours; small ones give a small batch more than one thread.
int64_t envs_per_block(int64_t envs) { return envs >= 256 ? 64 : envs >= 64 ? 32 : 16; }

}  // namespace

Loop::Loop(int64_t envs, Stage* policy, std::vector<Stage*> stages, std::vector<Column> before,
           std::vector<Column> after, const uint8_t* done)
    : envs_(envs), policy_(policy), stages_(std::move(stages)), columns_(std::move(before)),
      columns_before_(columns_.size()), done_(done), independent_(!policy || policy->independent()) {
  columns_.insert(columns_.end(), after.begin(), after.end());
  for (const Stage* stage : stages_) independent_ &= stage->independent();
}

int64_t Loop::run(const Destination& out, Noise noise, AtDone at_done) const {
  if (out.arrays.size() != columns_.size()) throw std::invalid_argument("expected one array for each column");
  for (size_t c = 0; c < columns_.size(); ++c)
    prefer_huge_pages(out.arrays[c], envs_ * out.steps * columns_[c].row_bytes);
  std::vector<uint8_t> ended(envs_);
  // A single step of given actions stays in one piece, so that an invalid action leaves every env as it was.
  if (!independent_ || at_done == AtDone::stop || !policy_)
    return run_envs({0, envs_}, out, noise, at_done, ended.data(), true);

  const int64_t block = envs_per_block(envs_);
  const auto run_block = [&](int64_t begin, int64_t end) {
    run_envs({begin, end}, out, noise, at_done, ended.data(), false);
  };
  if (envs_ * out.steps >= kMinThreadedFrames)
    parallel_for(envs_, block, run_block);
  else
    for (int64_t begin = 0; begin < envs_; begin += block) run_block(begin, std::min(envs_, begin + block));
  policy_->throw_if_failed();
  for (Stage* stage : stages_) stage->throw_if_failed();
  return out.steps;
}

void Loop::act(Envs envs, Tick tick) const {
  const AvoidAvx512 scope(!independent_);
  const int64_t block = policy_->independent() ? envs_per_block(envs_) : envs_;
  for (int64_t begin = envs.begin; begin < envs.end; begin += block)
    policy_->step({begin, std::min(envs.end, begin + block)}, tick);
}

int64_t Loop::run_envs(Envs envs, const Destination& out, Noise noise, AtDone at_done, uint8_t* ended,
                       bool may_throw) const {
  Recorder recorder(columns_, envs, out);
  int64_t made = 0;
  while (made < out.steps) {
    const Tick tick{made, noise.data + made * noise.bytes_per_step};
    if (policy_) act(envs, tick);
    if (policy_ && may_throw) policy_->throw_if_failed();
    recorder.record(0, columns_before_);
    for (Stage* stage : stages_) {
      stage->step(envs, tick);
      if (may_throw) stage->throw_if_failed();
    }
    recorder.record(columns_before_, columns_.size());
    recorder.end_step();
    ++made;

    uint8_t any_done = 0;
    for (int64_t e = envs.begin; e < envs.end; ++e) any_done |= done_[e];
    if (!any_done) continue;
    if (at_done == AtDone::stop || (at_done == AtDone::reset_unless_last_step && made == out.steps)) break;
    std::copy(done_ + envs.begin, done_ + envs.end, ended + envs.begin);  // resetting clears `done_`
    for (Stage* stage : stages_) stage->reset(envs, ended);
  }
  recorder.flush();
  return made;
}

int64_t number_trajectories(const uint8_t* done, int64_t envs, int64_t steps, int64_t* current, int64_t next_free,
                            int64_t* ids) {
  std::vector<int64_t> free_at(steps + 1);
  for (int64_t e = 0; e < envs; ++e)
    for (int64_t t = 0; t < steps; ++t) free_at[t + 1] += done[e * steps + t] != 0;
  free_at[0] = next_free;
  for (int64_t t = 0; t < steps; ++t) free_at[t + 1] += free_at[t];
  for (int64_t e = 0; e < envs; ++e) {
    int64_t id = current[e];
    for (int64_t t = 0; t < steps; ++t) {
      ids[e * steps + t] = id;
      if (done[e * steps + t]) id = free_at[t]++;
    }
    current[e] = id;
  }
  return free_at[steps];
}

}  // namespace torchrl
