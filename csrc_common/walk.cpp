// Walks lists of tensors for the frontend, several times faster than Python can.
//
// It reads a tensor through DLPack's C exchange interface, so it needs no torch header. The structs
// below are that interface's ABI, major version 1.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace py = pybind11;

namespace {

struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;  // code, bits and lanes
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

constexpr uint32_t kFloatCode = 2;

struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate, *managed_from_python, *managed_to_python;
  int (*view_of)(void* object, DLTensor* view);
};

template <class T>
py::bytes as_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

uintptr_t body_of(const PyObject* item) { return *reinterpret_cast<const uintptr_t*>(item + 1); }

// A walk is bound by cache misses, one chain of pointers per tensor, so it fetches ahead: first a
// Python object, and later whatever the first word of its body points to, which is torch's half.
void look_ahead(const py::list& items, size_t i) {
  PyObject** all = PySequence_Fast_ITEMS(items.ptr());
  if (i + 12 >= items.size()) return;
  __builtin_prefetch(all[i + 12]);
  const PyObject* soon = all[i + 6];
  if (Py_TYPE(soon)->tp_basicsize < Py_ssize_t{sizeof(PyObject) + sizeof(char*)}) return;
  const uintptr_t body = body_of(soon);
  for (int at = 0; at < 192; at += 64) __builtin_prefetch(reinterpret_cast<void*>(body + at));
}

class Walker {
 public:
  explicit Walker(const py::type& tensor_type)
      : tensor_type_(tensor_type),
        api_(
            py::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<ExchangeApi>()) {
    if (api_->major != 1 || !api_->view_of) throw py::attribute_error("another DLPack version");
  }

  // Returns (addresses, layout) as bytes, or None if some tensor is not plain strided memory, or
  // has lost some of that.
  py::object survey(const py::list& tensors) const {
    const size_t count = tensors.size();
    PyObject** items = PySequence_Fast_ITEMS(tensors.ptr());
    std::vector<uint64_t> addresses(count);
    std::vector<int64_t> layout;
    layout.reserve(8 * count);
    PyTypeObject* known = nullptr;
    for (size_t i = 0; i < count; ++i) {
      look_ahead(tensors, i);
      if (knows_bodies_ && i + 3 < count) fetch_storage(items[i + 3], known);
      DLTensor view;
      if (!is_local_tensor(Py_TYPE(items[i]), known) || api_->view_of(items[i], &view) != 0 ||
          is_lazy(items[i], view) || !is_backed(items[i], view)) {
        PyErr_Clear();
        return py::none();
      }
      addresses[i] = reinterpret_cast<uint64_t>(view.data) + view.byte_offset;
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

  // Each tensor's `_version`. Through Python, that takes longer than a small tensor's update.
  py::list versions(const py::list& tensors) const {
    py::list result(tensors.size());
    auto* tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type_.ptr());
    for (size_t i = 0; i < tensors.size(); ++i) {
      look_ahead(tensors, i);
      const py::handle item = PyList_GET_ITEM(tensors.ptr(), i);
      const bool can_peek = knows_counters_ && PyObject_TypeCheck(item.ptr(), tensor_type);
      const uint32_t* counter = can_peek ? counter_of(item.ptr()) : nullptr;
      py::object version = counter ? py::int_(counter[kVersion]) : py::getattr(item, "_version");
      PyList_SET_ITEM(result.ptr(), i, version.release().ptr());
    }
    return result;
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
  static bool is_lazy(py::handle tensor, const DLTensor& view) {
    int64_t size = 1;
    for (int dim = 0; dim < view.ndim; ++dim) size *= view.shape[dim];
    if (!view.data) return size > 0;
    return size == 1 && (view.dtype & 0xff) == kFloatCode && tensor.attr("is_neg")().cast<bool>();
  }

  // Whether the storage reaches to the tensor's last element.
  bool is_backed(py::handle tensor, const DLTensor& view) const {
    int64_t last = 0;
    for (int dim = 0; dim < view.ndim; ++dim) {
      if (view.shape[dim] == 0) return true;
      last += (view.shape[dim] - 1) * view.strides[dim];
    }
    const Memory memory = knows_bodies_ ? peek_at_storage(tensor.ptr()) : ask_for_storage(tensor);
    const uintptr_t start = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    return start + (last + 1) * (view.dtype >> 8 & 0xff) / 8 <= memory.first + memory.second;
  }

  using Memory = std::pair<uintptr_t, uintptr_t>;  // an address, and the bytes from there

  static Memory ask_for_storage(py::handle tensor) {
    const py::object storage = tensor.attr("untyped_storage")();
    return {storage.attr("data_ptr")().cast<uintptr_t>(),
            storage.attr("nbytes")().cast<uintptr_t>()};
  }

  // The same, from where torch keeps it. That is trusted only after `can_peek_at`.
  static const uintptr_t* storage_of(const PyObject* item) {
    return reinterpret_cast<const uintptr_t* const*>(body_of(item))[2];
  }

  static Memory peek_at_storage(const PyObject* item) {
    return {storage_of(item)[2], storage_of(item)[6]};
  }

  // The last link of the chain.
  void fetch_storage(const PyObject* item, const PyTypeObject* known) const {
    const PyTypeObject* type = Py_TYPE(item);
    if (type != known && type != reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) return;
    __builtin_prefetch(storage_of(item) + 2);
    __builtin_prefetch(storage_of(item) + 8);
  }

  // Checks each link against what Python says, before it follows that link.
  static bool can_peek_at(const py::object& tensor) {
    const auto storage = tensor.attr("untyped_storage")().attr("_cdata").cast<uintptr_t>();
    return tensor.attr("_cdata").cast<uintptr_t>() == body_of(tensor.ptr()) &&
           storage == reinterpret_cast<uintptr_t>(storage_of(tensor.ptr())) &&
           peek_at_storage(tensor.ptr()) == ask_for_storage(tensor);
  }

  // In a TensorImpl, the storage is followed by two pointers that a new tensor leaves null, and
  // then by the version counter. An inference tensor has none.
  static constexpr int kVersion = 4;  // after the counter's vtable and reference counts

  static const uint32_t* counter_of(const PyObject* item) {
    return reinterpret_cast<const uint32_t* const*>(body_of(item))[5];
  }

  static bool can_peek_at_counter(const py::object& tensor) {
    const auto* words = reinterpret_cast<const uintptr_t*>(body_of(tensor.ptr()));
    if (words[3] || words[4] || words[5] < 4096 || words[5] % alignof(void*)) return false;
    for (int write = 0; write < 3; ++write) {
      tensor.attr("zero_")();
      const auto version = tensor.attr("_version").cast<uint32_t>();
      if (counter_of(tensor.ptr())[kVersion] != version) return false;
    }
    return true;
  }

  py::object to_local_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("to_local"));
  py::type tensor_type_;
  const bool knows_bodies_ = can_peek_at(tensor_type_(123));
  const bool knows_counters_ = knows_bodies_ && can_peek_at_counter(tensor_type_(1));
  const ExchangeApi* api_;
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
void set_attributes(const py::list& items, const py::str& name, const py::object& values) {
  const py::list each = values.is_none() ? py::list() : py::list(values);
  for (size_t i = 0; i < items.size(); ++i) {
    look_ahead(items, i);
    py::setattr(PyList_GET_ITEM(items.ptr(), i), name, values.is_none() ? values : each[i]);
  }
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
      .def("survey", &Walker::survey)
      .def("versions", &Walker::versions);
  module.def("any_attribute", any_attribute);
  module.def("attributes", attributes, py::arg(), py::arg(), py::arg("for_none") = py::none());
  module.def("hold_same_values", hold_same_values);
  module.def("overlapping", overlapping);
  module.def("same_objects", same_objects);
  module.def("set_attributes", set_attributes);
  module.def("versions", versions);
}
