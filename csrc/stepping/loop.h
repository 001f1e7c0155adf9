// The rollout loop: policy, record, step, record, reset.
#pragma once

#include <vector>

#include "stepping/recorder.h"
#include "stepping/stage.h"

namespace torchrl {

struct Noise {
  const char* data;
  int64_t bytes_per_step;
};

// What happens when an episode ends.
enum class AtDone { stop, reset, reset_unless_last_step };

class Loop {
 public:
  // An independent policy gets at most 64 envs at a time, from a multiple of 16 on, whatever the threads.
  // `before` is recorded once the policy has acted, `after` once the env has stepped.
  Loop(int64_t envs, Stage* policy, std::vector<Stage*> stages, std::vector<Column> before, std::vector<Column> after,
       const uint8_t* done);

  // Whether `run` needs no GIL.
  bool independent() const { return independent_; }

  // Returns the number of steps made.
  int64_t run(const Destination& out, Noise noise, AtDone at_done) const;

 private:
  void act(Envs envs, Tick tick) const;
  int64_t run_envs(Envs envs, const Destination& out, Noise noise, AtDone at_done, uint8_t* ended,
                   bool may_throw) const;

  int64_t envs_;
  Stage* policy_;
  std::vector<Stage*> stages_;
  std::vector<Column> columns_;
  size_t columns_before_;
  const uint8_t* done_;
  bool independent_;
};

// Fills ids[envs, steps] from each env's `current` id. An env that ends takes the next free id, in order of time and
// then of env. Returns the next free id.
int64_t number_trajectories(const uint8_t* done, int64_t envs, int64_t steps, int64_t* current, int64_t next_free,
                            int64_t* ids);

}  // namespace torchrl
