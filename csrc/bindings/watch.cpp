// Notices any change to a set of dicts and lists, by identity, in a few nanoseconds an entry.
#include "bindings/bindings.h"

namespace torchrl {
namespace {

// Calls `visit` on each value of a dict or item of a list, and stops when it returns false.
template <class Visit>
bool each_item(PyObject* container, Visit visit) {
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);)
      if (!visit(value)) return false;
  } else {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i)
      if (!visit(PyList_GET_ITEM(container, i))) return false;
  }
  return visit(Py_Ellipsis);  // marks the end, so that an item that moves between containers is noticed
}

void require_containers(const nb::list& containers) {
  for (nb::handle container : containers)
    if (!PyDict_Check(container.ptr()) && !PyList_Check(container.ptr()))
      throw nb::type_error("only dicts and lists can be watched");
}

nb::list snapshot(const nb::list& containers) {
  require_containers(containers);
  nb::list items;
  for (nb::handle container : containers)
    each_item(container.ptr(), [&](PyObject* item) { return items.append(nb::handle(item)), true; });
  return items;
}

bool unchanged(const nb::list& containers, const nb::list& items) {
  require_containers(containers);
  const Py_ssize_t count = PyList_GET_SIZE(items.ptr());
  Py_ssize_t seen = 0;
  auto same = [&](PyObject* item) { return seen < count && PyList_GET_ITEM(items.ptr(), seen++) == item; };
  for (nb::handle container : containers)
    if (!each_item(container.ptr(), same)) return false;
  return seen == count;
}

}  // namespace

void bind_watch(nb::module_& module) {
  module.def("snapshot", &snapshot);
  module.def("unchanged", &unchanged);
}

}  // namespace torchrl
