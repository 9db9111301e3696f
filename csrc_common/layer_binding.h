// Turns the Python arguments and results of a layer op into a Call. Tensors are read through their
// Python attributes, so no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <set>
#include <string>
#include <vector>

#include "csrc_common/call.h"

namespace apex_adapt {

namespace py = pybind11;

// The tensors are valid, but no kernel takes their kind. Python sends the call to `reference`.
struct Unsupported : std::runtime_error {
  using runtime_error::runtime_error;
};

// The names and the types, as a schema spells them, of an op's arguments and then of its results.
class Signature {
 public:
  explicit Signature(const std::vector<std::pair<std::string, std::string>>& parameters) {
    const py::module_ torch = py::module_::import("torch");
    for (const char* name : {"float32", "float16", "bfloat16", "bool", "int32", "int64"}) {
      dtypes_.push_back(torch.attr(name));
    }
    for (const auto& [name, type] : parameters) parameters_.push_back({name, kind_of(type)});
  }

  void run(const LayerKernel& kernel, Place place, const py::tuple& values) const {
    require(values.size() == parameters_.size(), "%s takes %zu arguments and results, not %zu",
            kernel.op, parameters_.size(), values.size());
    const py::object first = values[0], device = first.attr(device_);
    std::vector<Argument> arguments(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      read(parameters_[i], values[i], device, arguments[i]);
    const TorchCall call(arguments, place, first, dtypes_[0]);
    // A launch blocks while a GPU's queue is full, and other threads should not wait with it.
    const py::gil_scoped_release without_gil;
    kernel.run(call);
  }

 private:
  enum class Kind { tensor, optional_tensor, number, integer, text, other };

  struct Parameter {
    std::string name;
    Kind kind;
  };

  // Its scratch memory comes from torch's allocator, which orders any reuse by the stream.
  class TorchCall : public Call {
   public:
    TorchCall(const std::vector<Argument>& arguments, Place place, py::handle like, py::handle fp32)
        : Call(arguments.data(), arguments.size(), place), like_(like), fp32_(fp32) {}

    float* scratch(int64_t count) const override {
      const py::gil_scoped_acquire with_gil;
      held_.push_back(like_.attr("new_empty")(count, py::arg("dtype") = fp32_));
      return reinterpret_cast<float*>(held_.back().attr("data_ptr")().cast<uintptr_t>());
    }

   private:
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

  void read(const Parameter& parameter, py::handle value, py::handle device, Argument& to) const {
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
        return read_tensor(value, device, to);
      case Kind::other:
        return;
    }
  }

  void read_tensor(py::handle tensor, py::handle device, Argument& to) const {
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
  std::vector<py::object> dtypes_;  // in the order of Element
  py::object dtype_ = interned("dtype"), device_ = interned("device"), shape_ = interned("shape");
  py::object stride_ = interned("stride"), data_ptr_ = interned("data_ptr");
};

// Gives the module the function `bound_for(op)` under the name of each op that has a kernel.
template <class Binder>
void bind_layers(py::module_& module, Binder bound_for) {
  py::register_local_exception<Unsupported>(module, "Unsupported");
  py::class_<Signature>(module, "Signature", py::module_local())
      .def(py::init<const std::vector<std::pair<std::string, std::string>>&>());
  std::set<std::string> ops;
  for (const LayerKernel* kernel = layer_kernels(); kernel; kernel = kernel->next) {
    if (ops.insert(kernel->op).second) module.def(kernel->op, bound_for(kernel->op));
  }
  module.attr("layer_ops") = ops;
}

}  // namespace apex_adapt
