// A small thread pool. Callers cut their work into tasks whose results do not depend on who runs them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace torchrl {

// Python passes torch.get_num_threads() before each threaded call.
void set_num_threads(int count);
int num_threads();

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

// Calls body(begin, end) on pieces of [0, total), each `grain` long. `body` must not throw.
template <class Body>
void parallel_for(int64_t total, int64_t grain, const Body& body) {
  auto piece = [&](int64_t index) { body(index * grain, std::min(total, (index + 1) * grain)); };
  using Piece = decltype(piece);
  const int64_t pieces = (total + grain - 1) / grain;
  if (pieces == 1) return piece(0);
  run_tasks(pieces, [](const void* context, int64_t index) { (*static_cast<const Piece*>(context))(index); }, &piece);
}

}  // namespace torchrl
