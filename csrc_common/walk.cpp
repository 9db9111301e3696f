// Walks lists of tensors for the frontend, several times faster than Python can.
//
// It reads a tensor through DLPack's C exchange interface, so it needs no torch header.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "dlpack.h"

namespace py = pybind11;

namespace {

namespace dlpack = apex_adapt::dlpack;

template <class T>
py::bytes as_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// A walk is bound by cache misses, so it fetches the Python objects ahead, and then whatever their
// first field points to, which for a tensor is its C++ side. A prefetch of any address is harmless.
void look_ahead(const py::list& items, size_t i) {
  PyObject** ahead = PySequence_Fast_ITEMS(items.ptr()) + i;
  if (i + 12 >= items.size()) return;
  __builtin_prefetch(ahead[12]);
  if (Py_TYPE(ahead[6])->tp_basicsize < Py_ssize_t{sizeof(PyObject) + sizeof(uintptr_t)}) return;
  uintptr_t field;
  std::memcpy(&field, ahead[6] + 1, sizeof field);
  for (uintptr_t line = 0; line < 4; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(field + 64 * line));
  }
}

class Walker {
 public:
  explicit Walker(const py::type& tensor_type)
      : tensor_type_(tensor_type),
        api_(
            py::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::Api>()) {
    if (api_->major != 1 || !api_->view_of) throw py::attribute_error("another DLPack version");
  }

  // Returns (addresses, layout) as bytes, or None if some tensor is not plain strided memory, or
  // has lost some of that. The latter is not asked of a tensor at its address in `verified`.
  py::object survey(const py::list& tensors, std::string_view verified, bool all_backed) const {
    const size_t count = tensors.size();
    const bool compares = verified.size() == count * sizeof(uint64_t);
    PyObject** items = PySequence_Fast_ITEMS(tensors.ptr());
    std::vector<uint64_t> addresses(count);
    std::vector<int64_t> layout;
    layout.reserve(8 * count);
    PyTypeObject* known = nullptr;
    for (size_t i = 0; i < count; ++i) {
      look_ahead(tensors, i);
      dlpack::View view;
      if (!is_local_tensor(Py_TYPE(items[i]), known) || api_->view_of(items[i], &view) != 0 ||
          is_lazy(items[i], view)) {
        PyErr_Clear();
        return py::none();
      }
      addresses[i] = reinterpret_cast<uint64_t>(view.data) + view.byte_offset;
      const bool is_verified =
          all_backed || (compares && !std::memcmp(&addresses[i], &verified[8 * i], 8));
      if (!is_verified && !is_backed(items[i], view)) return py::none();
      layout.push_back(reinterpret_cast<int64_t>(Py_TYPE(items[i])));
      layout.push_back(int64_t{view.device_type} << 32 | static_cast<uint32_t>(view.device_id));
      layout.push_back(int64_t{view.ndim} << 32 | view.dtype);
      for (int dim = 0; dim < view.ndim; ++dim) {
        layout.push_back(view.shape[dim]);
        layout.push_back(view.strides ? view.strides[dim] : 0);
      }
    }
    return py::make_tuple(as_bytes(addresses), as_bytes(layout));
  }

 private:
  // DLPack would describe a DTensor as its whole, at no address. `known` is a subclass that passed.
  bool is_local_tensor(PyTypeObject* type, PyTypeObject*& known) const {
    auto* tensor = reinterpret_cast<PyTypeObject*>(tensor_type_.ptr());
    if (type == tensor || type == known) return true;
    if (!PyType_IsSubtype(type, tensor) || _PyType_Lookup(type, to_local_.ptr())) return false;
    known = type;
    return true;
  }

  // As in `_walk.survey`. Only a lone float pays for a call into Python.
  static bool is_lazy(py::handle tensor, const dlpack::View& view) {
    int64_t size = 1;
    for (int dim = 0; dim < view.ndim; ++dim) size *= view.shape[dim];
    if (!view.data) return size > 0;
    return size == 1 && (view.dtype & 0xff) == dlpack::kFloat &&
           tensor.attr("is_neg")().cast<bool>();
  }

  // Whether the storage reaches to the tensor's last element.
  static bool is_backed(py::handle tensor, const dlpack::View& view) {
    int64_t last = 0;
    for (int dim = 0; dim < view.ndim; ++dim) {
      if (view.shape[dim] == 0) return true;
      last += (view.shape[dim] - 1) * view.strides[dim];
    }
    const py::object storage = tensor.attr("untyped_storage")();
    const uintptr_t start = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    return start + (last + 1) * (view.dtype >> 8 & 0xff) / 8 <=
           storage.attr("data_ptr")().cast<uintptr_t>() +
               storage.attr("nbytes")().cast<uintptr_t>();
  }

  py::object to_local_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("to_local"));
  py::type tensor_type_;
  const dlpack::Api* api_;
};

// Each item's attribute, with `for_none` in place of None.
py::list attributes(const py::list& items, const py::str& name, const py::object& for_none) {
  const size_t count = items.size();
  py::list result(count);
  for (size_t i = 0; i < count; ++i) {
    look_ahead(items, i);
    py::object value = py::getattr(PyList_GET_ITEM(items.ptr(), i), name);
    if (value.is_none()) value = for_none;
    PyList_SET_ITEM(result.ptr(), i, value.release().ptr());
  }
  return result;
}

bool any_attribute(const py::list& items, const py::str& name) {
  for (size_t i = 0; i < items.size(); ++i) {
    look_ahead(items, i);
    if (!py::getattr(PyList_GET_ITEM(items.ptr(), i), name).is_none()) return true;
  }
  return false;
}

// `values` is a list with one for each item, or None for all of them.
void set_attributes(const py::list& items, const py::str& name, const py::object& values,
                    const py::object& for_none) {
  const py::list each = values.is_none() ? py::list() : py::list(values);
  for (size_t i = 0; i < items.size(); ++i) {
    look_ahead(items, i);
    const py::object value = values.is_none() ? values : each[i];
    py::setattr(PyList_GET_ITEM(items.ptr(), i), name, value.is(for_none) ? py::none() : value);
  }
}

// The tensors of the nodes that accumulate gradients, in the autograd graph behind `root`.
py::list leaves_behind(const py::object& root) {
  const py::str next_functions("next_functions"), variable("variable");
  std::vector<py::object> nodes{root};  // A node keeps its address only while it is held.
  std::unordered_set<PyObject*> seen{root.ptr(), Py_None};
  py::list leaves;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const py::tuple edges = py::getattr(nodes[i], next_functions);
    if (edges.empty() && py::hasattr(nodes[i], variable)) leaves.append(nodes[i].attr(variable));
    for (const py::handle edge : edges) {
      py::object following = edge.cast<py::tuple>()[0];
      if (seen.insert(following.ptr()).second) nodes.push_back(std::move(following));
    }
  }
  return leaves;
}

py::list versions(const py::list& tensors) {
  static PyObject* const name = PyUnicode_InternFromString("_version");
  return attributes(tensors, py::reinterpret_borrow<py::str>(name), py::none());
}

// The indices of ranges without which none would overlap. Both arguments are 64-bit buffers.
py::list overlapping(const py::buffer& starts, const py::buffer& sizes) {
  const py::buffer_info start_info = starts.request(), size_info = sizes.request();
  if (start_info.size != size_info.size) throw py::value_error("each start needs a size");
  const auto* start = static_cast<const uint64_t*>(start_info.ptr);
  const auto* size = static_cast<const uint64_t*>(size_info.ptr);
  std::vector<std::pair<uint64_t, py::ssize_t>> order;
  order.reserve(size_info.size);
  for (py::ssize_t i = 0; i < size_info.size; ++i) {
    if (size[i]) order.emplace_back(start[i], i);
  }
  std::sort(order.begin(), order.end());
  py::list found;
  uint64_t end = 0;
  for (const auto& [first, index] : order) {
    if (first < end) {
      found.append(index);
    } else {
      end = first + size[index];
    }
  }
  return found;
}

// Whether the values of all `dicts`, one after another, are the very objects in `values`.
bool hold_same_values(const py::list& dicts, const py::list& values) {
  PyObject** expected = PySequence_Fast_ITEMS(values.ptr());
  PyObject** const end = expected + values.size();
  for (size_t i = 0; i < dicts.size(); ++i) {
    look_ahead(dicts, i);
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(PyList_GET_ITEM(dicts.ptr(), i), &at, nullptr, &value);) {
      if (expected == end || value != *expected++) return false;
    }
  }
  return expected == end;
}

bool same_objects(const py::list& first, const py::list& second) {
  return first.size() == second.size() &&
         (first.empty() ||
          !std::memcmp(PySequence_Fast_ITEMS(first.ptr()), PySequence_Fast_ITEMS(second.ptr()),
                       first.size() * sizeof(PyObject*)));
}

}  // namespace

PYBIND11_MODULE(_walk_native, module) {
  py::class_<Walker>(module, "Walker", py::module_local())
      .def(py::init<const py::type&>())
      .def("survey", &Walker::survey);
  module.def("any_attribute", any_attribute);
  module.def("attributes", attributes, py::arg(), py::arg(), py::arg("for_none") = py::none());
  module.def("hold_same_values", hold_same_values);
  module.def("leaves_behind", leaves_behind);
  module.def("overlapping", overlapping);
  module.def("same_objects", same_objects);
  module.def("set_attributes", set_attributes, py::arg(), py::arg(), py::arg(),
             py::arg("for_none") = py::none());
  module.def("versions", versions);
}
