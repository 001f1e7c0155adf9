// The dense kernels keep a batch feature-major: one row for each feature, one column for each sample.
//
// Vectors then run along the batch, so torch's weights are read as they are, any width is as fast as any other, and
// the heads are vectorised even for a single action. Rows are padded to whole vectors. Padding columns hold finite
// values, and zero gradients.
#pragma once

#include <cstdint>
#include <vector>

namespace torchrl {

struct Batch {
  int64_t size;    // samples
  int64_t stride;  // floats from one row to the next

  // Whole 16-float cache lines, and an odd number of them, so that the rows do not compete for one cache set.
  explicit Batch(int64_t size) : size(size), stride(((size + 15) / 16 | 1) * 16) {}
};

// A buffer for each thread, which starts on a cache line.
inline float* workspace(int64_t size) {
  thread_local std::vector<float> memory;
  if (memory.size() < std::size_t(size + 16)) memory.resize(size + 16);
  return memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % 64) / sizeof(float);
}

// From torch's [samples, width] to `width` rows, with zeros in the padding.
template <class T>
void to_rows(Batch batch, const T* from, int64_t width, float* rows) {
  for (int64_t f = 0; f < width; ++f) {
    float* row = rows + f * batch.stride;
    for (int64_t i = 0; i < batch.size; ++i) row[i] = static_cast<float>(from[i * width + f]);
    for (int64_t i = batch.size; i % 16 != 0; ++i) row[i] = 0;
  }
}

inline void from_rows(Batch batch, const float* rows, int64_t width, float* to) {
  for (int64_t i = 0; i < batch.size; ++i)
    for (int64_t f = 0; f < width; ++f) to[i * width + f] = rows[f * batch.stride + i];
}

}  // namespace torchrl
