// The Python binding: the operators without the cost of torch.ops, for tensors that override nothing.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/kernels.h"
#include "ops/ops.h"

namespace fused_residual {
namespace {

namespace py = pybind11;

// Whether the call may skip Python's __torch_function__ protocol.
bool is_direct(py::handle object) {
  return object.is_none() || (THPVariable_CheckExact(object.ptr()) && !at::impl::torch_function_mode_enabled());
}

at::Tensor unwrap(py::handle object) { return object.is_none() ? at::Tensor() : THPVariable_Unpack(object.ptr()); }

template <class Work>
py::object without_gil(Work work) {
  HANDLE_TH_ERRORS
  at::Tensor result;
  {
    const py::gil_scoped_release released;
    result = work();
  }
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result)));
  END_HANDLE_TH_ERRORS_PYBIND
}

std::optional<Target> target_of(py::handle inplace) {
  if (inplace.ptr() == Py_False) return Target::kNew;
  if (inplace.ptr() == Py_True) return Target::kInput;
  if (PyUnicode_Check(inplace.ptr()) && inplace.cast<std::string_view>() == "residual") return Target::kResidual;
  return std::nullopt;
}

py::object call_act_residual(py::handle x, py::handle residual, std::pair<std::string_view, double> kernel,
                             py::handle inplace, py::handle strategy) {
  const std::optional<Target> target = target_of(inplace);
  if (x.is_none() || !is_direct(x) || !is_direct(residual) || !target || !PyUnicode_Check(strategy.ptr())) {
    return py::none();
  }
  return without_gil([&, x = unwrap(x), residual = unwrap(residual), strategy = strategy.cast<std::string_view>()] {
    return act_residual(x, residual, parse_options(kernel.first, kernel.second, *target, strategy));
  });
}

void check_strategy(std::string_view activation, double parameter, std::string_view strategy) {
  HANDLE_TH_ERRORS
  parse_options(activation, parameter, Target::kNew, strategy);
  END_HANDLE_TH_ERRORS_PYBIND
}

py::object call_norm_act_residual(py::handle x, py::handle residual, py::handle weight, py::handle bias,
                                  py::handle running_mean, py::handle running_var, bool batch_statistics,
                                  double momentum, double eps, std::string_view activation, double parameter) {
  for (const py::handle object : {x, residual, weight, bias, running_mean, running_var}) {
    if (x.is_none() || !is_direct(object)) return py::none();
  }
  const BatchNorm norm{unwrap(weight), unwrap(bias), unwrap(running_mean), unwrap(running_var), batch_statistics,
                       momentum,       eps};
  return without_gil([&, x = unwrap(x), residual = unwrap(residual)] {
    return norm_act_residual(x, residual, norm, parse_activation(activation, parameter));
  });
}

// `counter += 1` for a plain integer on the CPU, without the dispatcher. Returns false for anything else.
bool increment(py::handle object) {
  if (object.is_none() || !is_direct(object)) return false;
  const at::Tensor& counter = THPVariable_Unpack(object.ptr());
  if (!kernels_can_run_unseen({}) || !is_ordinary(counter) || counter.is_inference()) return false;
  if (!counter.is_cpu() || counter.scalar_type() != at::kLong || counter.numel() != 1) return false;
  ++*counter.mutable_data_ptr<int64_t>();
  counter.unsafeGetTensorImpl()->bump_version();
  return true;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("act_residual", call_act_residual);
  m.def("norm_act_residual", call_norm_act_residual);
  m.def("increment", increment);
  m.def("check_strategy", check_strategy);
  m.def("cpu_instruction_set", [] { return cpu::kernels().name; });
}

}  // namespace fused_residual
