// Trees, scans and row copies.
#include "bindings/bindings.h"
#include "rows/rows.h"
#include "scans/scan.h"
#include "trees/segment_tree.h"

namespace torchrl {
namespace {

using Addresses = std::vector<Address<char>>;

std::vector<char*> pointers(const Addresses& addresses) { return {addresses.begin(), addresses.end()}; }

std::vector<Column> table(const Addresses& data, const std::vector<int64_t>& row_bytes) {
  std::vector<Column> columns(data.size());
  for (size_t c = 0; c < data.size(); ++c) columns[c] = {data[c], row_bytes.at(c)};
  return columns;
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
  bind_scans<float>(module.def_submodule("float32"));
  bind_scans<double>(module.def_submodule("float64"));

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

  using Sizes = std::vector<int64_t>;
  module.def(
      "gather_rows",
      [](const Addresses& data, const Sizes& row_bytes, int64_t rows, Address<const int64_t> index, int64_t count,
         const Addresses& out) { gather_rows(table(data, row_bytes), rows, index, count, pointers(out)); },
      WithoutGil());
  module.def(
      "scatter_rows",
      [](const Addresses& data, const Sizes& row_bytes, int64_t rows, Address<const int64_t> index, int64_t count,
         const Addresses& values) { scatter_rows(table(data, row_bytes), rows, index, count, pointers(values)); },
      WithoutGil());
  module.def(
      "write_rows",
      [](const Addresses& data, const Sizes& row_bytes, int64_t rows, int64_t start, int64_t step, int64_t count,
         const Addresses& values) { write_rows(table(data, row_bytes), rows, start, step, count, pointers(values)); },
      WithoutGil());
}

}  // namespace torchrl
