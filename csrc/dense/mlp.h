// Forward and backward passes of an MLP, or of an ensemble whose parameters are stacked [members, ...].
#pragma once

#include <vector>

#include "dense/matrix.h"

namespace torchrl {

enum class Activation { none, relu, tanh, elu, silu };

// A weight and a bias for each layer, in torch's layout. A null bias is absent.
using Parameters = std::vector<float*>;

struct Mlp {
  struct Layer {
    int64_t in, out;
    Activation activation;
    // Where its [members, out] rows start in a workspace. The last layer's are first. SiLU also keeps its input.
    int64_t row, input_row;
  };

  Mlp(const std::vector<int64_t>& widths, const std::vector<int>& activations, int64_t members);

  // `input` is shared by all members. `values` has `rows` rows, and starts with the output.
  void forward(Batch batch, const Parameters& parameters, const float* input, float* values) const;

  // `forward` in torch's layout, from [samples, in] to [members, samples, out]. It keeps nothing for `backward`.
  void infer(int64_t samples, const Parameters& parameters, const float* input, float* output) const;

  // `deltas` is laid out like `values`, and starts with the gradient of the output, which is overwritten.
  // `gradients` may be empty. `input_gradient` gets the input's rows from `first_input` on, for each member.
  void backward(Batch batch, const Parameters& parameters, const float* input, const float* values, float* deltas,
                const Parameters& gradients, float* input_gradient, int64_t first_input) const;

  std::vector<Layer> layers;
  int64_t members, rows = 0, weights = 0;
};

}  // namespace torchrl
