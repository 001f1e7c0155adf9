// The one checker of the tensors whose addresses reach a kernel.
//
// It reads a tensor through DLPack's C exchange table, which torch publishes on its Tensor class. That takes tens of
// nanoseconds, where each attribute read from Python takes hundreds, and it needs no libtorch.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "bindings/bindings.h"
#include "rows/rows.h"

namespace torchrl {
namespace {

// The parts of DLPack's ABI, major version 1, that are used here.
struct View {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeTable {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, View* out);
};

constexpr int32_t kCpu = 1;

// Set once, and kept for the life of the process.
struct {
  const ExchangeTable* table;
  PyObject *tensor_type, *parameter_type, *is_neg, *is_conj, *type_numbers, *requires_grad;
} torch;

constexpr uint8_t kComplex = 5;

int type_number(const View& view) { return view.type_code << 8 | view.type_bits; }

// False for anything but a Tensor or a Parameter with strided CPU memory.
bool read(PyObject* tensor, View& view) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if (type != torch.tensor_type && type != torch.parameter_type) return false;
  if (torch.table->view(tensor, &view) != 0) return PyErr_Clear(), false;
  return view.device_type == kCpu;
}

// A lazily negated or conjugated view does not hold the values that it shows.
bool holds_its_values(PyObject* tensor, const View& view) {
  auto is = [&](PyObject* test) { return nb::handle(test)(nb::handle(tensor)).ptr() == Py_True; };
  return !is(torch.is_neg) && !(view.type_code == kComplex && is(torch.is_conj));
}

int64_t element_count(const View& view) {
  int64_t count = 1;
  for (int d = 0; d < view.ndim; ++d) count *= view.shape[d];
  return count;
}

bool is_contiguous(const View& view) {
  int64_t expected = 1;
  for (int d = view.ndim - 1; view.strides && d >= 0; expected *= view.shape[d--])
    if (view.shape[d] != 1 && view.strides[d] != expected) return false;
  return true;
}

// `shape` is a sequence of sizes, or a number of elements.
bool has_shape(const View& view, PyObject* shape) {
  if (PyLong_Check(shape)) return nb::cast<int64_t>(nb::handle(shape)) == element_count(view);
  if (!PyTuple_Check(shape) && !PyList_Check(shape)) throw nb::type_error("a shape is a tuple, a list or an int");
  if (PySequence_Fast_GET_SIZE(shape) != view.ndim) return false;
  for (int d = 0; d < view.ndim; ++d)
    if (nb::cast<int64_t>(nb::handle(PySequence_Fast_GET_ITEM(shape, d))) != view.shape[d]) return false;
  return true;
}

uintptr_t start(const View& view) { return reinterpret_cast<uintptr_t>(view.data) + view.byte_offset; }

std::optional<uintptr_t> checked_address(PyObject* tensor, PyObject* dtype, PyObject* shape) {
  View view;
  PyObject* const number = PyDict_GetItem(torch.type_numbers, dtype);
  if (!number || !read(tensor, view) || PyLong_AsLong(number) != type_number(view) || !has_shape(view, shape)) return {};
  if (element_count(view) == 0) return 0;
  if (!view.data || !is_contiguous(view) || !holds_its_values(tensor, view)) return {};
  return start(view);
}

nb::object address(nb::handle tensor, nb::handle dtype, nb::handle shape) {
  const auto found = checked_address(tensor.ptr(), dtype.ptr(), shape.ptr());
  return found ? nb::object(nb::int_(*found)) : nb::none();
}

nb::object as_sequence(nb::handle items) {
  PyObject* const sequence = PySequence_Fast(items.ptr(), "expected a sequence");
  if (!sequence) throw nb::python_error();
  return nb::steal(sequence);
}

nb::object addresses(nb::handle given_tensors, nb::handle given_dtypes, nb::handle given_shapes) {
  const nb::object tensors = as_sequence(given_tensors), dtypes = as_sequence(given_dtypes), shapes = as_sequence(given_shapes);
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(tensors.ptr());
  if (PySequence_Fast_GET_SIZE(dtypes.ptr()) != count || PySequence_Fast_GET_SIZE(shapes.ptr()) != count) return nb::none();
  nb::list result;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const auto found = checked_address(PySequence_Fast_GET_ITEM(tensors.ptr(), i), PySequence_Fast_GET_ITEM(dtypes.ptr(), i),
                                       PySequence_Fast_GET_ITEM(shapes.ptr(), i));
    if (!found || *found == 0) return nb::none();
    result.append(*found);
  }
  return result;
}

// Of tensors that have passed the checks before.
nb::list starts(const nb::list& tensors) {
  nb::list result;
  for (nb::handle tensor : tensors) {
    View view;
    if (!read(tensor.ptr(), view) || (!view.data && element_count(view) > 0))
      throw nb::value_error("a tensor has no memory on the CPU any more");
    result.append(start(view));
  }
  return result;
}

// A 64-bit hash of the items' dtypes and shapes, and with `placed` of where their elements lie.
uint64_t fingerprint(const nb::list& items, bool placed) {
  uint64_t hash = 0;
  auto mix = [&](uint64_t value) { hash = ((hash ^ hash >> 29) + value + 1) * 0x9E3779B97F4A7C15; };
  for (nb::handle item : items) {
    View view;
    if (!read(item.ptr(), view)) {
      mix(item.is_none());
      continue;
    }
    mix(type_number(view) << 16 | view.ndim);
    for (int d = 0; d < view.ndim; ++d) mix(view.shape[d]);
    if (!placed) continue;
    mix(start(view));
    for (int d = 0; view.strides && d < view.ndim; ++d) mix(view.strides[d]);
  }
  return hash;
}

// Checks the tensors of one step, each [envs, ...], and copies them into columns [envs, steps, ...].
class StepColumns {
 public:
  StepColumns(const nb::list& columns, int time) {
    for (nb::handle tensor : columns) {
      View view;
      if (!read(tensor.ptr(), view) || time >= view.ndim || !is_contiguous(view))
        throw nb::value_error("a column must be contiguous CPU memory with a time dimension");
      Column column{start(view), type_number(view), {view.shape, view.shape + view.ndim}, 1, view.shape[time], view.type_bits / 8};
      column.shape.erase(column.shape.begin() + time);
      for (int d = 0; d + 1 < view.ndim; ++d) (d < time ? column.envs : column.bytes) *= column.shape[d];
      columns_.push_back(std::move(column));
    }
    sources_.resize(columns_.size());
  }

  // False, and nothing is written, if a tensor does not fit as it is, or needs a gradient.
  bool write(int64_t step, const nb::list& leaves) {
    if (leaves.size() != columns_.size()) return false;
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Column& column = columns_[c];
      PyObject* const leaf = PyList_GET_ITEM(leaves.ptr(), c);
      View view;
      if (step < 0 || step >= column.steps) throw nb::index_error("the step is outside the batch");
      if (!read(leaf, view) || !view.data || type_number(view) != column.type ||
          !std::equal(view.shape, view.shape + view.ndim, column.shape.begin(), column.shape.end()) ||
          !is_contiguous(view) || !holds_its_values(leaf, view) ||
          nb::getattr(leaf, torch.requires_grad).ptr() == Py_True)
        return false;
      sources_[c] = reinterpret_cast<const char*>(start(view));
    }
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Column& column = columns_[c];
      char* const to = reinterpret_cast<char*>(column.start) + step * column.bytes;
      if (column.bytes) copy_strided(to, column.steps * column.bytes, sources_[c], column.bytes, column.bytes, column.envs);
    }
    return true;
  }

 private:
  struct Column {
    uintptr_t start;
    int type;
    std::vector<int64_t> shape;  // of one step
    int64_t envs, steps, bytes;
  };
  std::vector<Column> columns_;
  std::vector<const char*> sources_;
};

void use_torch(nb::handle tensor_type, nb::handle parameter_type, nb::dict type_numbers) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  torch.table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!torch.table) throw nb::python_error();
  if (torch.table->major != 1 || !torch.table->view) throw nb::import_error("torch has an unknown DLPack version");
  torch.tensor_type = tensor_type.inc_ref().ptr();
  torch.parameter_type = parameter_type.inc_ref().ptr();
  torch.is_neg = nb::getattr(tensor_type, "is_neg").release().ptr();
  torch.is_conj = nb::getattr(tensor_type, "is_conj").release().ptr();
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.type_numbers = type_numbers.release().ptr();
}

}  // namespace

void bind_checker(nb::module_& module) {
  module.def("use_torch", &use_torch);
  module.def("address", &address, nb::arg().none(), nb::arg(), nb::arg());
  module.def("addresses", &addresses);
  module.def("starts", &starts);
  module.def("fingerprint", &fingerprint, nb::arg(), nb::arg("placed") = false);
  nb::class_<StepColumns>(module, "StepColumns").def(nb::init<const nb::list&, int>()).def("write", &StepColumns::write);
  // Reading os.environ takes ten times as long, and lanes ask at every call.
  module.def("lanes_are_switched_off", [] {
    const char* const setting = std::getenv("TORCHRL_FAST");
    return setting && std::strcmp(setting, "0") == 0;
  });
}

}  // namespace torchrl
