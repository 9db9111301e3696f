// Turns the Python arguments and results of a layer op into a Call. Tensors are read through DLPack
// or, with an older torch, through their Python attributes, so no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "csrc_common/call.h"
#include "csrc_common/dlpack.h"

namespace apex_adapt {

namespace py = pybind11;

// The tensors are valid, but no kernel takes their kind. Python sends the call to `reference`.
struct Unsupported : std::runtime_error {
  using runtime_error::runtime_error;
};

// Scratch memory that the caller has at hand, which is quicker than asking torch. Its count is a
// multiple of 16.
struct Lent {
  float* first = nullptr;
  int64_t count = 0;
};

// The names and the types, as a schema spells them, of an op's arguments and then of its results.
class Signature {
 public:
  using Names = std::vector<std::pair<std::string, std::string>>;

  Signature(const Names& arguments, const Names& results) : first_result_(arguments.size()) {
    const py::module_ torch = py::module_::import("torch");
    for (const char* name : {"float32", "float16", "bfloat16", "bool", "int32", "int64"}) {
      dtypes_.push_back(torch.attr(name));
    }
    for (const Names& names : {arguments, results}) {
      for (const auto& [name, type] : names) parameters_.push_back({name, kind_of(type)});
    }
    require(parameters_.size() <= kMostParameters, "an op may have %zu arguments and results",
            kMostParameters);
    tensor_type_ = torch.attr("Tensor");
    if (py::hasattr(tensor_type_, "__dlpack_c_exchange_api__")) {
      const py::object found = tensor_type_.attr("__dlpack_c_exchange_api__");
      if (py::isinstance<py::capsule>(found)) api_ = py::capsule(found).get_pointer<dlpack::Api>();
      if (api_ && (api_->major != 1 || !api_->view_of)) api_ = nullptr;
    }
  }

  void run(const LayerKernel& kernel, Place place, const py::tuple& values, Lent lent = {}) const {
    require(values.size() == parameters_.size(), "%s takes %zu arguments and results, not %zu",
            kernel.op, parameters_.size(), values.size());
    First first{PyTuple_GET_ITEM(values.ptr(), 0)};
    Argument arguments[kMostParameters];  // So large a block would be malloc's slowest kind.
    for (size_t i = 0; i < values.size(); ++i) {
      arguments[i] = {};
      const py::handle value = PyTuple_GET_ITEM(values.ptr(), i);
      read(parameters_[i], value, first, arguments[i]);
      if (i < first_result_ && arguments[i].is_given()) require_stored(value, arguments[i]);
    }
    const TorchCall call(arguments, values.size(), place, lent, first.tensor, dtypes_[0]);
    // A launch blocks while a GPU's queue is full, and other threads should not wait with it.
    const py::gil_scoped_release without_gil;
    kernel.run(call);
  }

 private:
  static constexpr size_t kMostParameters = 32;

  enum class Kind { tensor, optional_tensor, number, integer, text, other };

  struct Parameter {
    std::string name;
    Kind kind;
  };

  // The first argument, on whose device all must be.
  struct First {
    py::handle tensor;
    int32_t device_type = -1, device_id = -1;
  };

  // Beyond what was lent, its scratch comes from torch's allocator, which orders any reuse by the
  // stream.
  class TorchCall : public Call {
   public:
    TorchCall(const Argument* arguments, int count, Place place, Lent lent, py::handle like,
              py::handle fp32)
        : Call(arguments, count, place), lent_(lent), like_(like), fp32_(fp32) {}

    float* scratch(int64_t count) const override {
      if (0 < count && count <= lent_.count) {
        lent_.count -= (count + 15) & -16;
        return std::exchange(lent_.first, lent_.first + ((count + 15) & -16));
      }
      const py::gil_scoped_acquire with_gil;
      held_.push_back(like_.attr("new_empty")(count, py::arg("dtype") = fp32_));
      return reinterpret_cast<float*>(held_.back().attr("data_ptr")().cast<uintptr_t>());
    }

   private:
    mutable Lent lent_;
    py::handle like_, fp32_;
    mutable std::vector<py::object> held_;
  };

  static Kind kind_of(const std::string& type) {
    if (type == "Tensor") return Kind::tensor;
    if (type == "Optional[Tensor]") return Kind::optional_tensor;
    if (type == "float") return Kind::number;
    if (type == "int" || type == "bool") return Kind::integer;
    return type == "str" ? Kind::text : Kind::other;
  }

  void read(const Parameter& parameter, py::handle value, First& first, Argument& to) const {
    to.name = parameter.name.c_str();
    switch (parameter.kind) {
      case Kind::number:
        to.number = value.cast<double>();
        return;
      case Kind::integer:
        to.integer = value.cast<int64_t>();
        return;
      case Kind::text:
        to.text = PyUnicode_AsUTF8(value.ptr());
        if (!to.text) throw py::error_already_set();
        return;
      case Kind::optional_tensor:
        if (value.is_none()) return;
        [[fallthrough]];
      case Kind::tensor:
        if (!read_view(value, first, to)) read_attributes(value, first.tensor.attr(device_), to);
        return;
      case Kind::other:
        return;
    }
  }

  // The quick way. It leaves whatever is unusual to `read_attributes`, which says what is wrong.
  bool read_view(py::handle tensor, First& first, Argument& to) const {
    using namespace dlpack;
    static constexpr uint32_t kDtypes[] = {dtype(kFloat, 32), dtype(kFloat, 16), dtype(kBfloat, 16),
                                           dtype(kBool, 8),   dtype(kInt, 32),   dtype(kInt, 64)};
    auto* tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type_.ptr());
    View view;
    if (!api_ || !PyObject_TypeCheck(tensor.ptr(), tensor_type)) return false;
    if (api_->view_of(tensor.ptr(), &view) != 0) return PyErr_Clear(), false;
    if (tensor.is(first.tensor)) first = {tensor, view.device_type, view.device_id};
    const uint32_t* known = std::find(std::begin(kDtypes), std::end(kDtypes), view.dtype);
    const bool is_beside =
        view.device_type == first.device_type && view.device_id == first.device_id;
    if (known == std::end(kDtypes) || !is_beside || view.ndim > Argument::kMaxRank) return false;
    if (view.ndim && !view.strides) return false;
    to.element = static_cast<Element>(known - kDtypes + 1);
    to.rank = view.ndim;
    std::copy_n(view.shape, view.ndim, to.sizes);
    std::copy_n(view.strides, view.ndim, to.strides);
    to.data = static_cast<char*>(view.data) + view.byte_offset;
    return true;
  }

  // FSDP and offloading leave tensors whose storage is too short, and autograd some that have none,
  // or whose memory holds the negatives of their values.
  void require_stored(py::handle tensor, const Argument& x) const {
    static constexpr int kBytes[] = {0, 4, 2, 2, 1, 4, 8};  // in the order of Element
    if (x.numel() == 0) return;
    int64_t span = 1 + call_method(tensor, storage_offset_).cast<int64_t>();
    for (int i = 0; i < x.rank; ++i) span += (x.sizes[i] - 1) * x.strides[i];
    const int64_t held =
        call_method(call_method(tensor, untyped_storage_), nbytes_).cast<int64_t>();
    const bool fits = x.data && span * kBytes[static_cast<int>(x.element)] <= held;
    require(fits && !call_method(tensor, is_neg_).cast<bool>(), "%s is not in memory", x.name);
  }

  static py::object call_method(py::handle object, py::handle name) {
    PyObject* result = PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), nullptr);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  void read_attributes(py::handle tensor, const py::object& device, Argument& to) const {
    const py::object dtype = tensor.attr(dtype_), place = tensor.attr(device_);
    for (size_t i = 0; i < dtypes_.size(); ++i) {
      if (dtype.is(dtypes_[i])) to.element = static_cast<Element>(i + 1);
    }
    if (!to.is_given()) throw Unsupported("has no kernel for " + std::string(py::str(dtype)));
    if (!place.equal(device)) {
      throw py::value_error(
          py::str("{} must be on {}, but is on {}").format(to.name, device, place));
    }
    const py::tuple sizes = tensor.attr(shape_), strides = tensor.attr(stride_)();
    to.rank = sizes.size();
    if (to.rank > Argument::kMaxRank) throw Unsupported("has no kernel for so many dimensions");
    for (int i = 0; i < to.rank; ++i) {
      to.sizes[i] = sizes[i].cast<int64_t>();
      to.strides[i] = strides[i].cast<int64_t>();
    }
    to.data = reinterpret_cast<void*>(tensor.attr(data_ptr_)().cast<uintptr_t>());
  }

  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  std::vector<Parameter> parameters_;
  size_t first_result_;
  const dlpack::Api* api_ = nullptr;
  py::object tensor_type_;
  std::vector<py::object> dtypes_;  // in the order of Element
  py::object dtype_ = interned("dtype"), device_ = interned("device"), shape_ = interned("shape");
  py::object stride_ = interned("stride"), data_ptr_ = interned("data_ptr");
  py::object storage_offset_ = interned("storage_offset"), is_neg_ = interned("is_neg");
  py::object untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
};

// Gives the module the function `bound_for(op)` under the name of each op that has a kernel.
template <class Binder>
void bind_layers(py::module_& module, Binder bound_for) {
  py::register_local_exception<Unsupported>(module, "Unsupported");
  py::class_<Signature>(module, "Signature", py::module_local())
      .def(py::init<const Signature::Names&, const Signature::Names&>());
  std::set<std::string> ops;
  for (const LayerKernel* kernel = layer_kernels(); kernel; kernel = kernel->next) {
    if (ops.insert(kernel->op).second) module.def(kernel->op, bound_for(kernel->op));
  }
  module.attr("layer_ops") = ops;
}

}  // namespace apex_adapt
