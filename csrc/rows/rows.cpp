#include "rows/rows.h"

#include <sys/mman.h>

#include "common/checks.h"
#include "common/parallel.h"

namespace torchrl {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;
constexpr int64_t kPrefetchRows = 128;
constexpr int64_t kPrefetchBytes = 192;  // of a longer row; the CPU follows on by itself

int64_t rows_per_task(const std::vector<Column>& columns) {
  int64_t bytes = 1;
  for (const Column& column : columns) bytes += column.row_bytes;
  return std::max<int64_t>(1, kBytesPerTask / bytes);
}

// A tensor whose memory was released has a null address.
void check_arrays(const std::vector<Column>& columns, const std::vector<char*>& arrays) {
  if (columns.size() != arrays.size()) throw std::invalid_argument("expected one array for each column");
  for (size_t c = 0; c < columns.size(); ++c)
    if (columns[c].row_bytes > 0 && !(columns[c].data && arrays[c])) throw std::invalid_argument("a tensor has no memory");
}

// A source that lies inside the table could be overwritten before it is read, so it is copied aside first.
class Sources {
 public:
  Sources(const std::vector<Column>& columns, int64_t rows) : columns_(columns), rows_(rows) {}

  const char* safe(const char* source, int64_t bytes) {
    for (const Column& column : columns_)
      if (column.row_bytes > 0 &&
          source < column.data + (rows_ - 1) * column.stride + column.row_bytes && column.data < source + bytes)
        return copies_.emplace_back(source, source + bytes).data();
    return source;
  }

  std::vector<const char*> safe(const std::vector<char*>& values, int64_t count) {
    check_arrays(columns_, values);
    std::vector<const char*> result(values.size());
    for (size_t c = 0; c < values.size(); ++c) result[c] = safe(values[c], count * columns_[c].row_bytes);
    return result;
  }

 private:
  const std::vector<Column>& columns_;
  int64_t rows_;
  std::vector<std::vector<char>> copies_;
};

}  // namespace

void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // a refusal is harmless
#endif
}

void gather_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                 const std::vector<char*>& out) {
  if (count <= 0) return;
  check_indices(index, count, rows);
  check_arrays(columns, out);
  parallel_for(count, rows_per_task(columns), [&](int64_t first, int64_t last) {
    for (int64_t begin = first; begin < last; begin += kPrefetchRows) {
      const int64_t end = std::min(last, begin + kPrefetchRows);
      // Ask for all the memory first, so that the cache misses overlap.
      for (int64_t i = begin; i < end; ++i)
        for (const Column& column : columns) {
          if (column.row_bytes == 0) continue;
          const char* row = column.data + index[i] * column.stride;
          const int64_t reach = std::min(column.row_bytes, kPrefetchBytes) - 1;
          for (int64_t at = 0; at < reach; at += 64) __builtin_prefetch(row + at);
          __builtin_prefetch(row + reach);
        }
      for (size_t c = 0; c < columns.size(); ++c) {
        const Column column = columns[c];
        with_row_copy(column.row_bytes, [=, to = out[c]](auto copy) {
          for (int64_t i = begin; i < end; ++i) copy(to + i * column.row_bytes, column.data + index[i] * column.stride);
        });
      }
    }
  });
}

void scatter_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                  const std::vector<char*>& given) {
  if (count <= 0) return;
  check_indices(index, count, rows);
  Sources sources(columns, rows);
  const auto values = sources.safe(given, count);
  index = reinterpret_cast<const int64_t*>(sources.safe(reinterpret_cast<const char*>(index), count * 8));
  // Threads share out columns, not rows, so that the last of repeated indices always wins.
  const int64_t total = columns.size();
  parallel_for(total, count > rows_per_task(columns) ? 1 : total + 1, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const int64_t bytes = columns[c].row_bytes;
      with_row_copy(bytes, [&](auto copy) {
        for (int64_t i = 0; i < count; ++i) copy(columns[c].data + index[i] * columns[c].stride, values[c] + i * bytes);
      });
    }
  });
}

void write_rows(const std::vector<Column>& columns, int64_t rows, int64_t start, int64_t step, int64_t count,
                const std::vector<char*>& given) {
  if (count <= 0) return;
  if (step < 1 || step > rows || count > rows) throw std::out_of_range("the rows to write do not fit the table");
  check_indices(&start, 1, rows);
  const int64_t last = start + (count - 1) * step;
  check_indices(&last, 1, rows);
  Sources sources(columns, rows);
  const auto values = sources.safe(given, count);
  parallel_for(count, rows_per_task(columns), [&](int64_t begin, int64_t end) {
    for (size_t c = 0; c < columns.size(); ++c) {
      const int64_t bytes = columns[c].row_bytes, stride = step * columns[c].stride;
      if (bytes == 0) continue;
      char* to = columns[c].data + start * columns[c].stride + begin * stride;
      if (stride == bytes)
        std::memcpy(to, values[c] + begin * bytes, (end - begin) * bytes);
      else
        copy_strided(to, stride, values[c] + begin * bytes, bytes, bytes, end - begin);
    }
  });
}

}  // namespace torchrl
