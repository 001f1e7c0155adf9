// Prioritized replay: a sum tree to draw from, and a min tree of the same leaves for the importance weights.
#pragma once

#include "trees/segment_tree.h"

namespace torchrl {

struct Priorities {
  SegmentTree sums, mins;

  // Sets the leaves to (priority + eps) ** alpha, and returns the largest. Bad input changes nothing.
  template <class T>
  double update(const int64_t* index, const T* priority, int64_t count, double eps, double alpha) const;

  // Sets the leaves to `mass`, and returns the largest index.
  int64_t fill(const int64_t* index, int64_t count, double mass) const;

  // One leaf for each number in [0, 1), and its weight (smallest leaf / leaf) ** beta.
  template <class T>
  void draw(const double* uniform, int64_t count, double beta, int64_t* index, T* weight) const;
};

}  // namespace torchrl
