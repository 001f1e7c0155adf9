// One part of in-place stepping: an env, a transform or a policy that reads and writes arrays of [envs, width].
#pragma once

#include <cstdint>

namespace torchrl {

// The envs [begin, end) of a batch.
struct Envs {
  int64_t begin, end;
};

struct Tick {
  int64_t step;       // counted from the start of this call
  const char* noise;  // this step's noise, for all envs; only policies read it
};

class Stage {
 public:
  virtual ~Stage() = default;
  virtual void step(Envs envs, Tick tick) = 0;
  // `ended[e]` says whether env e starts anew. By default a stage's outputs are a function of its inputs.
  virtual void reset(Envs envs, const uint8_t* ended) { step(envs, {}); }
  // True if the stage calls no Python, never throws, and may step different envs from different threads.
  virtual bool independent() const { return true; }
  // An independent stage notes a fault in `step` and reports it here, once. The loop calls this outside its threads.
  virtual void throw_if_failed() {}
};

}  // namespace torchrl
