#include "dense/optimizer.h"

#include <cmath>
#include <numeric>

#include "common/isa.h"
#include "common/parallel.h"

namespace torchrl {
struct AdamFactors {
  float clip, coupled_decay, shrink, mean_rate, beta2, square_rate, step_size, unbias, eps;
};
}  // namespace torchrl

#define TORCHRL_KERNELS "dense/optimizer_kernels.h"
#include "common/each_isa.h"

namespace torchrl {
namespace {

constexpr int64_t kPieceSize = 8192, kSizeForThreads = 1 << 16;

// The moments of a dead unit decay into the denormal range, where some CPUs are a hundred times slower.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Tensors cut into pieces of a fixed size, so that sums do not depend on the number of threads.
struct Pieces {
  struct Piece {
    size_t tensor;
    int64_t first, size;
  };
  std::vector<Piece> all;
  int64_t total = 0;

  template <class Tensors>
  explicit Pieces(const Tensors& tensors) {
    all.reserve(2 * tensors.size());
    for (size_t t = 0; t < tensors.size(); total += tensors[t++].size)
      for (int64_t first = 0; first < tensors[t].size; first += kPieceSize)
        all.push_back({t, first, std::min(kPieceSize, tensors[t].size - first)});
  }

  template <class Body>
  void each(Body body) const {
    const int64_t count = all.size();
    parallel_for(count, total >= kSizeForThreads ? 1 : count + 1, [&](int64_t begin, int64_t end) {
      [[maybe_unused]] FlushDenormals flush;
      for (int64_t i = begin; i < end; ++i) body(all[i], i);
    });
  }
};

}  // namespace

void adam_step(const std::vector<AdamSlot>& slots, const std::vector<AdamGroup>& groups, double max_norm) {
  const Pieces pieces(slots);
  double clip = 1;
  if (max_norm > 0) {
    std::vector<double> squares(pieces.all.size());
    pieces.each([&](Pieces::Piece piece, int64_t i) {
      squares[i] = TORCHRL_DISPATCH(sum_of_squares(slots[piece.tensor].gradient + piece.first, piece.size));
    });
    clip = std::min(max_norm / (std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)) + 1e-6), 1.0);
  }
  std::vector<AdamFactors> factors(slots.size());
  for (size_t s = 0; s < slots.size(); ++s) {
    const AdamGroup& g = groups.at(slots[s].group);
    const double step = *slots[s].step += 1;
    if (s > 0 && slots[s].group == slots[s - 1].group && step == *slots[s - 1].step) {
      factors[s] = factors[s - 1];
      continue;
    }
    factors[s] = {float(clip),
                  float(g.decoupled ? 0 : g.weight_decay),
                  float(g.decoupled ? 1 - g.lr * g.weight_decay : 1),
                  float(1 - g.beta1),
                  float(g.beta2),
                  float(1 - g.beta2),
                  float(g.lr / (1 - std::pow(g.beta1, step))),
                  float(1 / std::sqrt(1 - std::pow(g.beta2, step))),
                  float(g.eps)};
  }
  pieces.each([&](Pieces::Piece piece, int64_t) {
    const AdamSlot& s = slots[piece.tensor];
    const int64_t at = piece.first;
    TORCHRL_DISPATCH(adam(s.parameter + at, s.gradient + at, s.mean + at, s.square + at, piece.size, factors[piece.tensor]));
  });
}

void polyak_step(const std::vector<PolyakPair>& pairs, float tau) {
  Pieces(pairs).each([&](Pieces::Piece piece, int64_t) {
    const PolyakPair& pair = pairs[piece.tensor];
    TORCHRL_DISPATCH(lerp(pair.target + piece.first, pair.source + piece.first, piece.size, tau));
  });
}

}  // namespace torchrl
