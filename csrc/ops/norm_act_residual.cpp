#include <ATen/Context.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/result_type.h>

#include "../autograd/backward.h"
#include "../bridge/folding.h"
#include "ops.h"
#include "raw.h"

namespace fused_residual {
namespace {

at::Tensor fuse(const at::Tensor& x, const at::Tensor& residual, const BatchNorm& norm, const Activation& activation) {
  if (!needs_gradient({x, norm.weight, norm.bias, residual})) {
    return std::get<0>(raw::norm_forward(x, residual, norm, activation));
  }
  Settings settings{activation};
  settings.gradient_type = parameter_type_of(x, norm);
  settings.batch_statistics = norm.batch_statistics;
  settings.eps = norm.eps;
  Recorder recorder(kNormActResidualBackward, std::move(settings), {x, norm.weight, norm.bias, residual});
  const bool keeps = needs_gradient({x, norm.weight, norm.bias});
  // Saving can raise, so it comes before the running statistics move.
  if (keeps) {
    recorder.save_and_watch(x);
    recorder.save(norm.weight);
  }
  auto [out, coefficients] = raw::norm_forward(x, residual, norm, activation);
  recorder.attach_to_new(out);
  if (keeps) recorder.save(coefficients);
  return out;
}

at::Tensor stock_batch_norm(const at::Tensor& x, const BatchNorm& norm) {
  // Only for torch.func: in a traced graph, reshapes would keep the norm from merging with a convolution.
  const bool transformed = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  const Folding folding = transformed ? Folding(x) : Folding();
  return folding.unfold(at::batch_norm(folding.fold(x), norm.weight, norm.bias, norm.running_mean, norm.running_var,
                                       norm.batch_statistics, norm.momentum, norm.eps,
                                       at::globalContext().userEnabledCuDNN()));
}

}  // namespace

at::Tensor norm_act_residual(const at::Tensor& x, const at::Tensor& residual, const BatchNorm& norm,
                             const Activation& activation) {
  const bool eager = is_running_eagerly() && is_ordinary(x);
  if (eager) {
    TORCH_CHECK_VALUE(!norm.batch_statistics || x.dim() < 2 || x.numel() != x.size(1) || x.numel() == 0,
                      "Expected more than 1 value per channel when training, got input size torch.Size(", x.sizes(),
                      ")");
    // Before the running statistics move.
    if (residual.defined() && is_ordinary(residual)) check_addable(x, residual);
  }
  if (!eager || !suits_norm_kernels(x, norm)) {
    return act_residual(stock_batch_norm(x, norm), residual, {activation});
  }
  const at::MemoryFormat format = norm_format(x);
  const at::Tensor dense = differentiable_contiguous(x, format);
  if (!residual.defined()) return fuse(dense, residual, norm, activation);
  const bool alike = is_ordinary(residual) && residual.sizes() == x.sizes() && residual.dtype() == x.dtype() &&
                     residual.is_contiguous(format);
  if (alike) return fuse(dense, residual, norm, activation);
  return differentiable_add(fuse(dense, {}, norm, activation), residual, at::result_type(x, residual));
}

}  // namespace fused_residual
