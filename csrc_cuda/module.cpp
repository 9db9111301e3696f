// The Python binding. It takes addresses and includes no torch header, so it serves any torch.
#include "csrc_common/binding.h"
#include "csrc_common/layer_binding.h"
#include "csrc_cuda/ops.h"

namespace apex_adapt::cuda {
namespace {

using Address = uintptr_t;  // 0 for none
using BoundTables = std::vector<std::reference_wrapper<const BoundTable>>;

template <class T = float>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Tables unbound(const BoundTables& bound) {
  Tables tables;
  for (const BoundTable& table : bound) tables.push_back(&table);
  return tables;
}

// Each group is its options, and the address of its learning rate if that is on the device.
using BoundGroups = std::vector<std::pair<Numbers, Address>>;

Groups groups_for(const BoundTables& tables, const BoundGroups& given) {
  for (const BoundTable& table : tables) table.check_groups(given.size());
  Groups groups;
  for (const auto& [options, lr] : given) groups.push_back({options, at(lr)});
  return groups;
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  bind_table(module);
  py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::class_<Stream>(module, "Stream", py::module_local()).def(py::init<int, uintptr_t>());

  bind_layers(module, [](const char* op) {
    return [kernel = &find_layer_kernel(op, "cuda")](Stream stream, int multiprocessors,
                                                     const Signature& signature, py::tuple values) {
      signature.run(*kernel, {multiprocessors, stream.device, stream.handle}, values);
    };
  });
  module.attr("architectures") = APEX_ARCHITECTURES;
  module.def("toolkit_version", toolkit_version);
  module.def("driver_version", driver_version);
  module.def("probe", probe);
  module.def("count_chunks", [](const BoundTables& t) { return count_chunks(unbound(t)); });
  module.def("scratch_size", [](const std::string& rule, const BoundTables& tables) {
    return scratch_size(rule, unbound(tables));
  });

  // A launch blocks while the device's queue is full, and other threads should not wait with it.
  const auto op = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>());
  };
  op("scale", [](Stream stream, const BoundTables& tables, Address factor, Address found_inf) {
    scale(stream, unbound(tables), at(factor), at(found_inf));
  });
  op("update_scale", [](Stream stream, Address state, const Fields<ScalePolicy>& policy,
                        Address found_inf, Address loss, Address outcome) {
    update_scale(stream, at<ScaleState>(state), from_fields<ScalePolicy>(policy), at(found_inf),
                 at(loss), at<ScaleOutcome>(outcome));
  });
  op("grad_stats", [](Stream stream, const BoundTables& tables, float order, Address factor,
                      Address found_inf, Address partials) {
    grad_stats(stream, unbound(tables), Norm{order}, at(factor), at(found_inf), at(partials));
  });
  op("tensor_norms",
     [](Stream stream, const BoundTables& tables, float order, Address partials, Address norms) {
       tensor_norms(stream, unbound(tables), Norm{order}, at(partials), at(norms));
     });
  op("clip_factor", [](Stream stream, Address partials, int64_t count, float order, float max_norm,
                       float eps, Address factor, Address total, Address clipped_factor) {
    clip_factor(stream, at(partials), count, Norm{order}, max_norm, eps, at(factor), at(total),
                at(clipped_factor));
  });
  op("count_steps", [](Stream stream, const BoundTables& tables, Address skip) {
    count_steps(stream, unbound(tables), at(skip));
  });
  op("adopt_weights",
     [](Stream stream, const BoundTables& tables) { adopt_weights(stream, unbound(tables)); });
  op("measure", [](Stream stream, const std::string& rule, const BoundTables& tables,
                   const BoundGroups& groups, Address factor, Address scratch) {
    measure(stream, rule, unbound(tables), groups_for(tables, groups), at(factor), at(scratch));
  });
  op("update", [](Stream stream, const std::string& rule, const BoundTables& tables,
                  const BoundGroups& groups, Address factor, Address skip, Address scratch) {
    update(stream, rule, unbound(tables), groups_for(tables, groups), at(factor), at(skip),
           at(scratch));
  });
}

}  // namespace apex_adapt::cuda
