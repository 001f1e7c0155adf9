// Copies of whole rows between the columns of a table, whatever their types.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace torchrl {

// Calls body(copy), where copy(to, from) copies one row. The common sizes become single moves.
template <class Body>
inline void with_row_copy(int64_t bytes, Body body) {
  switch (bytes) {
    case 0: return;
    case 1: return body([](char* to, const char* from) { *to = *from; });
    case 4: return body([](char* to, const char* from) { std::memcpy(to, from, 4); });
    case 8: return body([](char* to, const char* from) { std::memcpy(to, from, 8); });
    case 12: return body([](char* to, const char* from) { std::memcpy(to, from, 12); });
    case 16: return body([](char* to, const char* from) { std::memcpy(to, from, 16); });
    default: return body([bytes](char* to, const char* from) { std::memcpy(to, from, bytes); });
  }
}

// Copies `count` rows of `bytes` each, which lie `*_stride` bytes apart.
inline void copy_strided(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t bytes,
                         int64_t count) {
  with_row_copy(bytes, [&](auto copy) {
    for (int64_t i = 0; i < count; ++i) copy(to + i * to_stride, from + i * from_stride);
  });
}

struct Column {
  char* data;
  int64_t row_bytes;
  int64_t stride;  // from one row to the next, in bytes: the columns of a table may be interleaved
};

// Asks the system to back this memory with huge pages, which spares most page faults and TLB misses.
void prefer_huge_pages(char* data, int64_t bytes);

// out[c][i] = columns[c][index[i]], for indices below `rows`.
void gather_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                 const std::vector<char*>& out);

// columns[c][index[i]] = values[c][i]; of repeated indices the last wins.
void scatter_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                  const std::vector<char*>& values);

// columns[c][start + i * step] = values[c][i].
void write_rows(const std::vector<Column>& columns, int64_t rows, int64_t start, int64_t step, int64_t count,
                const std::vector<char*>& values);

}  // namespace torchrl
