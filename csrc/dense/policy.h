// An MLP policy as a stage of the rollout loop. It reads torch's parameters in place.
#pragma once

#include <atomic>
#include <vector>

#include "dense/heads.h"
#include "dense/mlp.h"
#include "stepping/stage.h"

namespace torchrl {

// Some of the rows of a network, as an array [envs, width] of the loop.
struct Tap {
  float* array;
  int64_t first_row, width;
};

// What a head works on. `scratch` has three times as many rows as the output, and three more.
struct HeadRows {
  Batch batch;
  int64_t first_env;
  const float* output;
  float* scratch;
  const float* noise;  // this step's, for all envs; null if the policy draws none
};

class PolicyHead {
 public:
  virtual ~PolicyHead() = default;
  virtual void act(HeadRows rows) const = 0;
};

// Noise: standard normal [envs, dims], if the head is random.
struct GaussianHead final : PolicyHead {
  Gaussian gaussian;
  float *action, *scale, *log_prob;  // `log_prob` may be null

  GaussianHead(Gaussian gaussian, float* action, float* scale, float* log_prob)
      : gaussian(gaussian), action(action), scale(scale), log_prob(log_prob) {}
  void act(HeadRows rows) const override;
};

// Adds sigma * (mean + std * noise) and clamps. `sigma` is one value; the others hold one for each dimension.
struct Perturbation {
  const float *sigma, *mean, *std, *low, *high;
};

// Noise: standard normal [envs, dims], if there is a perturbation.
struct DeterministicHead final : PolicyHead {
  Squash squash;
  Perturbation perturbation;
  float* action;

  DeterministicHead(Squash squash, Perturbation perturbation, float* action)
      : squash(squash), perturbation(perturbation), action(action) {}
  void act(HeadRows rows) const override;
};

// Picks the best choice, or with noise draws one. `score` gets its log-probability if the output is logits, and else
// its value. With logits the noise is uniform [envs]. With values it is uniform [2, envs]: whether to explore, with
// probability `epsilon`, and what to choose then.
struct ChoiceHead final : PolicyHead {
  Choice choice;
  bool logits, one_hot;
  int64_t envs;
  const float* epsilon;
  int64_t* action;
  float* score;  // may be null

  ChoiceHead(Choice choice, bool logits, bool one_hot, int64_t envs, const float* epsilon, int64_t* action, float* score)
      : choice(choice), logits(logits), one_hot(one_hot), envs(envs), epsilon(epsilon), action(action), score(score) {}
  void act(HeadRows rows) const override;
};

class Policy final : public Stage {
 public:
  // `inputs` are joined. `outputs` tap the network's workspace.
  Policy(Mlp mlp, Parameters parameters, std::vector<Tap> inputs, std::vector<Tap> outputs, const PolicyHead* head,
         bool has_noise)
      : mlp_(std::move(mlp)), parameters_(std::move(parameters)), inputs_(std::move(inputs)),
        outputs_(std::move(outputs)), head_(head), has_noise_(has_noise) {}
  void step(Envs envs, Tick tick) override;
  void throw_if_failed() override;

 private:
  Mlp mlp_;
  Parameters parameters_;
  std::vector<Tap> inputs_, outputs_;
  const PolicyHead* head_;
  bool has_noise_;
  std::atomic<bool> saw_nan_{false};
};

}  // namespace torchrl
