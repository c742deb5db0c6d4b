// The public operators in the dispatcher, as torch.ops.fused_residual.*.
#include <torch/library.h>

#include "ops.h"

namespace fused_residual {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

at::Tensor or_none(const MaybeTensor& tensor) { return tensor.value_or(at::Tensor()); }

template <Target kTarget>
at::Tensor act_residual_op(const at::Tensor& x, const MaybeTensor& residual, std::string_view activation,
                           double parameter, std::string_view strategy) {
  return act_residual(x, or_none(residual), parse_options(activation, parameter, kTarget, strategy));
}

at::Tensor into_residual_op(const at::Tensor& residual, const at::Tensor& x, std::string_view activation,
                            double parameter, std::string_view strategy) {
  return act_residual_op<Target::kResidual>(x, residual, activation, parameter, strategy);
}

at::Tensor norm_act_residual_op(const at::Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
                                const MaybeTensor& bias, const MaybeTensor& running_mean,
                                const MaybeTensor& running_var, bool batch_statistics, double momentum, double eps,
                                std::string_view activation, double parameter) {
  const BatchNorm norm{
      or_none(weight), or_none(bias), or_none(running_mean), or_none(running_var), batch_statistics, momentum, eps};
  return norm_act_residual(x, or_none(residual), norm, parse_activation(activation, parameter));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fused_residual, m) {
  m.def("act_residual(Tensor x, Tensor? residual, str activation, float parameter, str strategy) -> Tensor");
  m.def("act_residual_(Tensor(a!) x, Tensor? residual, str activation, float parameter, str strategy) -> Tensor(a!)");
  m.def(
      "act_residual_into_(Tensor(a!) residual, Tensor x, str activation, float parameter, str strategy) -> Tensor(a!)");
  m.def(
      "norm_act_residual(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, bool batch_statistics, float momentum, float eps, str activation, float parameter) "
      "-> Tensor");
  // Composite, so that forward AD, torch.func and subclasses reach the choice of path and then see ATen calls.
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatchedDecomposition,
                         c10::DispatchKey::Functionalize}) {
    m.impl("act_residual", torch::dispatch(key, act_residual_op<Target::kNew>));
    m.impl("act_residual_", torch::dispatch(key, act_residual_op<Target::kInput>));
    m.impl("act_residual_into_", torch::dispatch(key, into_residual_op));
    m.impl("norm_act_residual", torch::dispatch(key, norm_act_residual_op));
  }
}

}  // namespace fused_residual
