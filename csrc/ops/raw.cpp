#include "raw.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "../bridge/elementwise.h"

namespace fused_residual::raw {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

MaybeTensor maybe(const at::Tensor& tensor) { return tensor.defined() ? MaybeTensor(tensor) : std::nullopt; }

at::Tensor run_act_forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& out,
                           const Activation& activation, Keep keep) {
  const DimOrder order = dim_order(x);
  if (keep == Keep::kCodes) {
    at::Tensor codes = allocate_codes(activation, x);
    run_elementwise(Step::kForwardCoding, activation, order, {x, residual}, {out}, codes);
    return codes;
  }
  at::Tensor copy = keep == Keep::kCopy ? allocate_in_order(x.sizes(), order, x.options()) : at::Tensor();
  run_elementwise(Step::kForward, activation, order, {x, residual}, {out, copy});
  return copy;
}

MaybeTensor act_forward_op(const at::Tensor& x, const MaybeTensor& residual, const at::Tensor& out, int64_t activation,
                           double parameter, int64_t keep) {
  return maybe(run_act_forward(x, residual.value_or(at::Tensor()), out, {static_cast<int>(activation), parameter},
                               static_cast<Keep>(keep)));
}

std::tuple<at::Tensor, at::Tensor> norm_forward_op(const at::Tensor& x, const MaybeTensor& residual,
                                                   const MaybeTensor& weight, const MaybeTensor& bias,
                                                   const MaybeTensor& running_mean, const MaybeTensor& running_var,
                                                   bool batch_statistics, double momentum, double eps,
                                                   int64_t activation, double parameter) {
  const at::Tensor none;
  const BatchNorm norm{weight.value_or(none),
                       bias.value_or(none),
                       running_mean.value_or(none),
                       running_var.value_or(none),
                       batch_statistics,
                       momentum,
                       eps};
  return run_norm_forward(x, residual.value_or(none), norm, {static_cast<int>(activation), parameter});
}

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

// With neither a mode nor a profiler looking on, the dispatcher would only cost time.
bool is_observed() { return c10::impl::dispatch_mode_enabled() || at::hasCallbacks(); }

}  // namespace

at::Tensor act_forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& out,
                       const Activation& activation, Keep keep) {
  if (!is_observed()) return run_act_forward(x, residual, out, activation, keep);
  static const auto op = find_operator<decltype(act_forward_op)>("fused_residual::_act_forward");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(x, maybe(residual), out, activation.index, activation.parameter, static_cast<int64_t>(keep))
      .value_or(at::Tensor());
}

std::tuple<at::Tensor, at::Tensor> norm_forward(const at::Tensor& x, const at::Tensor& residual, const BatchNorm& norm,
                                                const Activation& activation) {
  if (!is_observed()) return run_norm_forward(x, residual, norm, activation);
  static const auto op = find_operator<decltype(norm_forward_op)>("fused_residual::_norm_forward");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(x, maybe(residual), maybe(norm.weight), maybe(norm.bias), maybe(norm.running_mean),
                 maybe(norm.running_var), norm.batch_statistics, norm.momentum, norm.eps, activation.index,
                 activation.parameter);
}

TORCH_LIBRARY_FRAGMENT(fused_residual, m) {
  m.def(
      "_act_forward(Tensor x, Tensor? residual, Tensor(a!) target, int activation, float parameter, int keep) -> "
      "Tensor?");
  m.def(
      "_norm_forward(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, bool batch_statistics, float momentum, float eps, int activation, float parameter) "
      "-> (Tensor, Tensor)");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    m.impl("_act_forward", torch::dispatch(key, act_forward_op));
    m.impl("_norm_forward", torch::dispatch(key, norm_forward_op));
  }
}

}  // namespace fused_residual::raw
