#include "rows/rows.h"

#include "common/checks.h"
#include "common/parallel.h"

namespace torchrl {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;
constexpr int64_t kPrefetchDistance = 16;

int64_t rows_per_task(const std::vector<Column>& columns) {
  int64_t bytes = 1;
  for (const Column& column : columns) bytes += column.row_bytes;
  return std::max<int64_t>(1, kBytesPerTask / bytes);
}

void require_one_each(const std::vector<Column>& columns, const std::vector<char*>& arrays) {
  if (columns.size() != arrays.size()) throw std::invalid_argument("expected one array for each column");
}

// A source that lies inside the table could be overwritten before it is read, so it is copied aside first.
class Sources {
 public:
  Sources(const std::vector<Column>& columns, int64_t rows) : columns_(columns), rows_(rows) {}

  const char* safe(const char* source, int64_t bytes) {
    for (const Column& column : columns_)
      if (source < column.data + rows_ * column.row_bytes && column.data < source + bytes)
        return copies_.emplace_back(source, source + bytes).data();
    return source;
  }

  std::vector<const char*> safe(const std::vector<char*>& values, int64_t count) {
    require_one_each(columns_, values);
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

void gather_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                 const std::vector<char*>& out) {
  require_one_each(columns, out);
  check_indices(index, count, rows);
  parallel_for(count, rows_per_task(columns), [&](int64_t begin, int64_t end) {
    for (size_t c = 0; c < columns.size(); ++c) {
      const char* from = columns[c].data;
      const int64_t bytes = columns[c].row_bytes;
      with_row_copy(bytes, [&, to = out[c]](auto copy) {
        for (int64_t i = begin; i < end; ++i) {
          const char* ahead = from + index[std::min(i + kPrefetchDistance, end - 1)] * bytes;
          __builtin_prefetch(ahead);
          __builtin_prefetch(ahead + std::min<int64_t>(bytes - 1, 64));
          copy(to + i * bytes, from + index[i] * bytes);
        }
      });
    }
  });
}

void scatter_rows(const std::vector<Column>& columns, int64_t rows, const int64_t* index, int64_t count,
                  const std::vector<char*>& given) {
  Sources sources(columns, rows);
  const auto values = sources.safe(given, count);
  index = reinterpret_cast<const int64_t*>(sources.safe(reinterpret_cast<const char*>(index), count * 8));
  check_indices(index, count, rows);
  // Threads share out columns, not rows, so that the last of repeated indices always wins.
  const int64_t total = columns.size();
  parallel_for(total, count > rows_per_task(columns) ? 1 : total + 1, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const int64_t bytes = columns[c].row_bytes;
      with_row_copy(bytes, [&](auto copy) {
        for (int64_t i = 0; i < count; ++i) copy(columns[c].data + index[i] * bytes, values[c] + i * bytes);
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
      const int64_t bytes = columns[c].row_bytes;
      if (bytes == 0) continue;
      char* to = columns[c].data + (start + begin * step) * bytes;
      if (step == 1)
        std::memcpy(to, values[c] + begin * bytes, (end - begin) * bytes);
      else
        copy_strided(to, step * bytes, values[c] + begin * bytes, bytes, bytes, end - begin);
    }
  });
}

}  // namespace torchrl
