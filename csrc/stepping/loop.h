// The rollout loop: policy, record, step, record, reset.
#pragma once

#include <vector>

#include "rows/rows.h"
#include "stepping/stage.h"

namespace torchrl {

// Where a run of steps goes: one [envs, steps, width] array for each recorded column.
struct Destination {
  std::vector<char*> arrays;
  int64_t steps;
};

struct Noise {
  const char* data;
  int64_t bytes_per_step;
};

// What happens when an episode ends.
enum class AtDone { stop, reset, reset_unless_last_step };

class Loop {
 public:
  // `before` is recorded once the policy has acted, `after` once the env has stepped.
  Loop(int64_t envs, Stage* policy, std::vector<Stage*> stages, std::vector<Column> before, std::vector<Column> after,
       const uint8_t* done);

  // Whether `run` needs no GIL.
  bool independent() const { return independent_; }

  // Returns the number of steps made.
  int64_t run(const Destination& out, Noise noise, AtDone at_done) const;

 private:
  int64_t run_envs(Envs envs, const Destination& out, Noise noise, AtDone at_done,
                   uint8_t* ended) const;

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
