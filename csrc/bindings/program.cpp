// Runs the recorded calls of a fused update. torchrl/ops/program.py keeps alive whatever they point to.
#include <algorithm>

#include "bindings/calls.h"
#include "dense/matrix.h"

namespace torchrl {
namespace {

using Sources = std::vector<Address<const void>>;

struct Program {
  enum Type { float32, float64, int64, boolean };

  Batch batch;
  std::vector<std::tuple<size_t, int, int64_t, Address<float>>> loads;  // which source, its type, its width, its rows
  std::vector<Call> calls;

  void run(const Sources& sources) const {
    for (const auto& [source, type, width, rows] : loads) {
      const void* from = sources.at(source);
      if (type == float32) to_rows(batch, static_cast<const float*>(from), width, rows);
      if (type == float64) to_rows(batch, static_cast<const double*>(from), width, rows);
      if (type == int64) to_rows(batch, static_cast<const int64_t*>(from), width, rows);
      if (type == boolean) to_rows(batch, static_cast<const uint8_t*>(from), width, rows);
    }
    for (const Call& call : calls) call.make();
  }
};

void clear(float* values, int64_t count) { std::fill_n(values, count, 0.f); }
void copy(const float* from, int64_t count, float* to) { std::copy_n(from, count, to); }

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Batch>(module, "Batch").def(nb::init<int64_t>()).def_ro("stride", &Batch::stride);
  nb::class_<Call>(module, "Call").def("make", [](const Call& call) { call.make(); });
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, Batch batch, decltype(Program::loads) loads, std::vector<Call> calls) {
             new (self) Program{batch, std::move(loads), std::move(calls)};
           })
      .def("run", &Program::run, WithoutGil());
  module.def("clear", recorded(&clear));
  module.def("copy", recorded(&copy));
  module.def("to_rows", recorded(&to_rows<float>));
}

}  // namespace torchrl
