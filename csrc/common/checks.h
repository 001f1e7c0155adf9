#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace torchrl {

// Kernels call this before they write anything, so that a bad index changes nothing.
inline void check_indices(const int64_t* index, int64_t count, int64_t size) {
  for (int64_t i = 0; i < count; ++i)
    if (index[i] < 0 || index[i] >= size)
      throw std::out_of_range("index " + std::to_string(index[i]) + " is out of range: expected 0 <= index < " +
                              std::to_string(size));
}

}  // namespace torchrl
