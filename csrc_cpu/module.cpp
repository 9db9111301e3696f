// The Python binding. It takes addresses and includes no torch header, so it serves any torch.
#include <map>

#include "csrc_common/binding.h"
#include "csrc_common/layer_binding.h"
#include "csrc_common/loss_scale.h"
#include "csrc_cpu/ops.h"

namespace apex_adapt::cpu {
namespace {

template <auto kPass>
void run_pass(const Ops& ops, const BoundTable& table, const std::string& rule,
              const std::vector<Numbers>& groups, float factor) {
  table.check_groups(groups.size());
  (ops.*kPass)(rule, table, groups, factor);
}

std::pair<float, float> clip(const std::vector<float>& partial_norms, float order, float max_norm,
                             float eps) {
  const Norm norm{order};
  double total = 0;
  for (const float part : partial_norms) total = norm.merge<double>(total, norm.term(part));
  const float result = norm.finish(total);
  return {result, clip_coefficient(result, max_norm, eps)};
}

void turn_scaler(uintptr_t state, uintptr_t outcome, const Fields<ScalePolicy>& policy,
                 bool overflowed, float loss) {
  *reinterpret_cast<ScaleOutcome*>(outcome) = update_scale(
      *reinterpret_cast<ScaleState*>(state), from_fields<ScalePolicy>(policy), overflowed, loss);
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  bind_layers(module, [runnable = instruction_sets()](const char* op) {
    std::map<std::string, const LayerKernel*> kernels;
    for (const std::string& name : runnable) kernels[name] = &find_layer_kernel(op, name.c_str());
    return [=](const std::string& instruction_set, int threads, const Signature& signature,
               const py::tuple& values) {
      const auto found = kernels.find(instruction_set);
      require(found != kernels.end(), "this processor cannot run %s", instruction_set.c_str());
      alignas(64) float scratch[4096];
      signature.run(*found->second, {threads, 0, 0}, values, {scratch, std::size(scratch)});
    };
  });

  bind_table(module);
  module.def("instruction_sets", instruction_sets);
  module.def("clip", clip);
  module.def("update_scale", turn_scaler);

  py::class_<Ops>(module, "Ops", py::module_local())
      .def(py::init<const std::string&, int>())
      .def(
          "scale",
          [](const Ops& ops, const BoundTable& table, float factor) {
            return ops.scale(table, factor);
          },
          without_gil)
      .def(
          "stats",
          [](const Ops& ops, const BoundTable& table, float order, float factor) {
            const Stats stats = ops.stats(table, Norm{order}, factor);
            return std::pair{stats.norm, stats.finite};
          },
          without_gil)
      .def(
          "norms",
          [](const Ops& ops, const BoundTable& table, float order) {
            return ops.norms(table, Norm{order});
          },
          without_gil)
      .def("count_steps", [](const Ops& ops, const BoundTable& table) { ops.count_steps(table); })
      .def(
          "adopt_weights",
          [](const Ops& ops, const BoundTable& table) { ops.adopt_weights(table); }, without_gil)
      .def("measure", run_pass<&Ops::measure>, without_gil)
      .def("measure_and_update", run_pass<&Ops::measure_and_update>, without_gil)
      .def("update", run_pass<&Ops::update>, without_gil);
}

}  // namespace apex_adapt::cpu
