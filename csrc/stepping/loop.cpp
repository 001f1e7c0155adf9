#include "stepping/loop.h"

#include <stdexcept>

#include "common/parallel.h"

namespace torchrl {
namespace {

// A block of envs runs through all its steps while its state is in cache. The size is fixed, whatever the threads.
constexpr int64_t kEnvsPerBlock = 64;
constexpr int64_t kStagingBytes = 1 << 17;

// Gathers several steps in time order and then writes each env's run of them at once. Writing step by step would touch
// a distant cache line for every env and column.
class Recorder {
 public:
  Recorder(const std::vector<Column>& columns, Envs envs, const Destination& out)
      : columns_(columns), envs_(envs), count_(envs.end - envs.begin), out_(out) {
    int64_t step_bytes = 1;
    for (const Column& column : columns) step_bytes += column.row_bytes * count_;
    depth_ = count_ < 4 ? 1 : std::max<int64_t>(1, std::min(out.steps, kStagingBytes / step_bytes));
    if (depth_ > 1) staging_.resize(depth_ * step_bytes);
  }

  void record(size_t first, size_t last) {
    char* area = staging_.data();
    for (size_t c = 0; c < last; ++c) {
      const int64_t bytes = columns_[c].row_bytes;
      const char* from = columns_[c].data + envs_.begin * bytes;
      if (depth_ == 1) {
        if (c >= first) copy_strided(row(c, envs_.begin), out_.steps * bytes, from, bytes, bytes, count_);
        continue;
      }
      if (c >= first) std::copy_n(from, count_ * bytes, area + staged_ * count_ * bytes);
      area += depth_ * count_ * bytes;
    }
  }

  void end_step() {
    if (++staged_ == depth_) flush();
  }

  void flush() {
    const char* area = staging_.data();
    for (size_t c = 0; depth_ > 1 && c < columns_.size(); ++c) {
      const int64_t bytes = columns_[c].row_bytes;
      for (int64_t e = 0; e < count_; ++e)
        copy_strided(row(c, envs_.begin + e), bytes, area + e * bytes, count_ * bytes, bytes, staged_);
      area += depth_ * count_ * bytes;
    }
    written_ += staged_;
    staged_ = 0;
  }

 private:
  char* row(size_t c, int64_t env) const {
    return out_.arrays[c] + (env * out_.steps + written_) * columns_[c].row_bytes;
  }

  const std::vector<Column>& columns_;
  const Envs envs_;
  const int64_t count_;
  const Destination& out_;
  int64_t written_ = 0, depth_, staged_ = 0;
  std::vector<char> staging_;
};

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
  std::vector<uint8_t> ended(envs_);
  if (!independent_ || at_done == AtDone::stop) return run_envs({0, envs_}, out, noise, at_done, ended.data());
  parallel_for(envs_, kEnvsPerBlock,
               [&](int64_t begin, int64_t end) { run_envs({begin, end}, out, noise, at_done, ended.data()); });
  return out.steps;
}

int64_t Loop::run_envs(Envs envs, const Destination& out, Noise noise, AtDone at_done,
                       uint8_t* ended) const {
  Recorder recorder(columns_, envs, out);
  int64_t made = 0;
  while (made < out.steps) {
    const Tick tick{made, noise.data + made * noise.bytes_per_step};
    if (policy_) policy_->step(envs, tick);
    recorder.record(0, columns_before_);
    for (Stage* stage : stages_) stage->step(envs, tick);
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
