// Copies each step from the stages' arrays, [envs, width], into the batch, [envs, steps, width].
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "rows/rows.h"
#include "stepping/stage.h"

namespace torchrl {

// Where a run of steps goes: one [envs, steps, width] array for each recorded column.
struct Destination {
  std::vector<char*> arrays;
  int64_t steps;
};

// Transposes 8 x 8 bytes as eight words, by swapping ever smaller blocks. Most columns are flags of one byte.
inline void transpose_bytes(char* to, int64_t to_stride, const char* from, int64_t from_stride) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint64_t rows[8];
  for (int i = 0; i < 8; ++i) std::memcpy(&rows[i], from + i * from_stride, 8);
  const auto swap_blocks = [&](int size, uint64_t mask) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i & size) continue;
      const uint64_t difference = ((rows[i] >> 8 * size) ^ rows[i + size]) & mask;
      rows[i] ^= difference << 8 * size;
      rows[i + size] ^= difference;
    }
  };
  swap_blocks(4, 0x00000000ffffffff);
  swap_blocks(2, 0x0000ffff0000ffff);
  swap_blocks(1, 0x00ff00ff00ff00ff);
  for (int i = 0; i < 8; ++i) std::memcpy(to + i * to_stride, &rows[i], 8);
}

// to[e][t] = from[t][e], for items of `bytes` each. The strides are those of the first index.
inline void transpose(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t bytes, int64_t envs,
                      int64_t steps) {
  with_row_copy(bytes, [=](auto copy) {
    for (int64_t first = 0; first < envs; first += 8) {
      const int64_t last = std::min(envs, first + 8);
      int64_t tiled = 0;
      if (bytes == 1 && last - first == 8)
        for (; tiled + 8 <= steps; tiled += 8)
          transpose_bytes(to + first * to_stride + tiled, to_stride, from + tiled * from_stride + first, from_stride);
      for (int64_t e = first; e < last && tiled < steps; ++e)
#pragma GCC unroll 4
        for (int64_t t = tiled; t < steps; ++t)
          copy(to + e * to_stride + t * bytes, from + t * from_stride + e * bytes);
    }
  });
}

// Gathers several steps in time order and then writes each env's run of them at once. Writing step by step would touch
// a distant cache line for every env and column.
class Recorder {
 public:
  Recorder(const std::vector<Column>& columns, Envs envs, const Destination& out)
      : columns_(columns), envs_(envs), count_(envs.end - envs.begin), out_(out) {
    int64_t step_bytes = 1;
    for (const Column& column : columns) step_bytes += stride(column);
    const int64_t fitting = std::min(kMaxDepth, kStagingBytes / step_bytes);
    depth_ = count_ < 4 ? 1 : std::max<int64_t>(1, std::min(out.steps, fitting < 8 ? fitting : fitting / 8 * 8));
    if (depth_ > 1) staging_.reset(new char[depth_ * step_bytes]);
  }

  // Records the columns [first, last).
  void record(size_t first, size_t last) {
    char* area = staging_.get();
    for (size_t c = 0; c < last; ++c) {
      const int64_t bytes = columns_[c].row_bytes;
      const char* from = columns_[c].data + envs_.begin * bytes;
      if (depth_ == 1) {
        if (c >= first) copy_strided(next_row(c), out_.steps * bytes, from, bytes, bytes, count_);
        continue;
      }
      if (c >= first) std::copy_n(from, count_ * bytes, area + staged_ * stride(columns_[c]));
      area += depth_ * stride(columns_[c]);
    }
  }

  void end_step() {
    if (++staged_ == depth_) flush();
  }

  void flush() {
    const char* area = staging_.get();
    for (size_t c = 0; depth_ > 1 && c < columns_.size(); ++c) {
      const int64_t bytes = columns_[c].row_bytes;
      transpose(next_row(c), out_.steps * bytes, area, stride(columns_[c]), bytes, count_, staged_);
      area += depth_ * stride(columns_[c]);
    }
    written_ += staged_;
    staged_ = 0;
  }

 private:
  // Deep enough that a run of flags fills a cache line, and small enough for the second-level cache.
  static constexpr int64_t kMaxDepth = 64, kStagingBytes = 1 << 18;

  // An odd number of cache lines, so that one env's staged steps do not all compete for a few sets of the cache.
  int64_t stride(const Column& column) const { return ((column.row_bytes * count_ + 63) / 64 | 1) * 64; }

  char* next_row(size_t c) const {
    return out_.arrays[c] + (envs_.begin * out_.steps + written_) * columns_[c].row_bytes;
  }

  const std::vector<Column>& columns_;
  const Envs envs_;
  const int64_t count_;
  const Destination& out_;
  int64_t written_ = 0, depth_, staged_ = 0;
  std::unique_ptr<char[]> staging_;
};

}  // namespace torchrl
