#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>

#include "../bridge/aten_formulas.h"
#include "../bridge/folding.h"
#include "../bridge/norm.h"
#include "backward.h"

namespace fused_residual {
namespace {

constexpr int kBiasEdge = 2, kResidualEdge = 3;

// Runs the norm again, in a form that can be differentiated and traced.
std::array<at::Tensor, 3> with_aten(const Context& context, const at::Tensor& grad, std::array<bool, 3> wanted) {
  const Settings& settings = context.settings;
  const Folding folding(context.saved[0]);
  const at::Tensor x = folding.fold(context.saved[0]), &weight = context.saved[1], &coefficients = context.saved[2];
  const auto kept = [&](Coefficient row) { return coefficients[row].to(settings.gradient_type); };
  const at::Tensor bias = context.stand_in(kept(kBias), kBiasEdge);
  const at::Tensor running_mean = settings.batch_statistics ? at::Tensor() : kept(kMean);
  const at::Tensor running_var = settings.batch_statistics ? at::Tensor() : kept(kVariance);
  const auto [normed, mean, inverse_deviation] =
      at::native_batch_norm(x, weight, bias, running_mean, running_var, settings.batch_statistics, 0, settings.eps);
  const auto [grad_x, grad_weight, grad_bias] = at::native_batch_norm_backward(
      aten::input_gradient(settings.activation, folding.fold(grad), normed), x, weight, running_mean, running_var, mean,
      inverse_deviation, settings.batch_statistics, settings.eps, wanted);
  return {folding.unfold(grad_x), grad_weight, grad_bias};
}

Tensors gradients(Context& context) {
  const Settings& settings = context.settings;
  const at::Tensor& grad = context.grads[0];
  Tensors result(4);
  if (!grad.defined()) return result;
  if (context.wanted[kResidualEdge]) result[kResidualEdge] = grad;
  const std::array<bool, 3> wanted{context.wanted[0], context.wanted[1], context.wanted[kBiasEdge]};
  if (wanted == std::array<bool, 3>{}) return result;
  const at::Tensor &x = context.saved[0], &coefficients = context.saved[2];
  const bool kernels = !at::GradMode::is_enabled() && kernels_can_run_unseen({grad, x, coefficients});
  const auto computed = kernels ? run_norm_backward(grad, x, coefficients, settings.batch_statistics, settings.eps,
                                                    settings.activation, settings.gradient_type, wanted)
                                : with_aten(context, grad, wanted);
  std::copy(computed.begin(), computed.end(), result.begin());
  return result;
}

}  // namespace

const BackwardFunction kNormActResidualBackward{"NormActResidualBackward", gradients};

}  // namespace fused_residual
