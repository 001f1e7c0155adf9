// Trees, scans and row copies.
#include "bindings/bindings.h"
#include "rows/rows.h"
#include "scans/scan.h"
#include "trees/priorities.h"
#include "trees/segment_tree.h"

namespace torchrl {
namespace {

using Addresses = std::vector<Address<char>>;
using Sizes = std::vector<int64_t>;
using Index = Address<const int64_t>;

std::vector<char*> pointers(const Addresses& addresses) { return {addresses.begin(), addresses.end()}; }

std::vector<Column> table(const Addresses& data, const Sizes& row_bytes, const Sizes& strides) {
  std::vector<Column> columns(data.size());
  for (size_t c = 0; c < data.size(); ++c) columns[c] = {data[c], row_bytes.at(c), strides.at(c)};
  return columns;
}

Priorities priorities(double* sums, double* mins, const Sizes& offsets, int64_t limit) {
  return {{sums, offsets, limit, Reduction::sum}, {mins, offsets, limit, Reduction::min}};
}

template <class T>
void bind_priorities(nb::module_ module) {
  module.def(
      "update_priorities",
      [](Address<double> sums, Address<double> mins, const Sizes& offsets, int64_t limit, Index index,
         Address<const T> priority, int64_t count, double eps, double alpha) {
        return priorities(sums, mins, offsets, limit).update<T>(index, priority, count, eps, alpha);
      },
      WithoutGil());
  module.def(
      "draw_by_priority",
      [](Address<double> sums, Address<double> mins, const Sizes& offsets, Address<const double> uniform, int64_t count,
         double beta, Address<int64_t> index, Address<T> weight) {
        priorities(sums, mins, offsets, 0).draw<T>(uniform, count, beta, index, weight);
      },
      WithoutGil());
}

template <class T>
void bind_scans(nb::module_ module) {
  using In = Address<const T>;
  using Flags = Address<const uint8_t>;
  module.def(
      "scan",
      [](int64_t outer, int64_t time, int64_t inner, In x, In c, Address<T> y, bool reverse) {
        (reverse ? reverse_scan<T> : forward_scan<T>)({outer, time, inner}, x, c, y);
      },
      WithoutGil());
  module.def(
      "lambda_returns",
      [](int64_t outer, int64_t time, int64_t inner, In reward, In value, In next_value, Flags done, Flags terminated,
         double gamma, double lambda, Address<T> advantage, Address<T> target) {
        lambda_returns<T>({outer, time, inner}, {reward, value, next_value, done, terminated}, gamma, lambda, advantage,
                          target);
      },
      WithoutGil());
}

}  // namespace

void bind_tensor_ops(nb::module_& module) {
  const auto float32 = module.def_submodule("float32"), float64 = module.def_submodule("float64");
  bind_scans<float>(float32);
  bind_scans<double>(float64);
  bind_priorities<float>(float32);
  bind_priorities<double>(float64);

  module.def(
      "fill_priorities",
      [](Address<double> sums, Address<double> mins, const Sizes& offsets, int64_t limit, Index index, int64_t count,
         double mass) { return priorities(sums, mins, offsets, limit).fill(index, count, mass); },
      WithoutGil());
  module.def(
      "tree_update",
      [](Address<double> nodes, std::vector<int64_t> offsets, int64_t capacity, bool sum, Address<const int64_t> index,
         Address<const double> value, int64_t count) {
        SegmentTree{nodes, std::move(offsets), capacity, sum ? Reduction::sum : Reduction::min}.update(index, value,
                                                                                                       count);
      },
      WithoutGil());
  module.def(
      "tree_search",
      [](Address<double> nodes, std::vector<int64_t> offsets, Address<const double> mass, Address<int64_t> index,
         int64_t count, bool stratified) {
        SegmentTree{nodes, std::move(offsets), 0, Reduction::sum}.search(mass, index, count, stratified);
      },
      WithoutGil());

  module.def("prefer_huge_pages", [](Address<char> data, int64_t bytes) { prefer_huge_pages(data, bytes); });
  module.def(
      "gather_rows",
      [](const Addresses& data, const Sizes& row_bytes, const Sizes& strides, int64_t rows, Index index, int64_t count,
         const Addresses& out) { gather_rows(table(data, row_bytes, strides), rows, index, count, pointers(out)); },
      WithoutGil());
  module.def(
      "scatter_rows",
      [](const Addresses& data, const Sizes& row_bytes, const Sizes& strides, int64_t rows, Index index, int64_t count,
         const Addresses& values) {
        scatter_rows(table(data, row_bytes, strides), rows, index, count, pointers(values));
      },
      WithoutGil());
  module.def(
      "write_rows",
      [](const Addresses& data, const Sizes& row_bytes, const Sizes& strides, int64_t rows, int64_t start, int64_t step,
         int64_t count, const Addresses& values) {
        write_rows(table(data, row_bytes, strides), rows, start, step, count, pointers(values));
      },
      WithoutGil());
}

}  // namespace torchrl
