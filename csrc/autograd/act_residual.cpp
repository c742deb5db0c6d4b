#include <ATen/ops/ones.h>

#include "../bridge/aten_formulas.h"
#include "../bridge/elementwise.h"
#include "backward.h"

namespace fused_residual {
namespace {

at::Tensor allocate_gradient(const Settings& settings, const at::Tensor& grad) {
  return allocate_in_order(grad.sizes(), settings.order, grad.options().dtype(settings.gradient_type));
}

at::Tensor gate_by_codes(const Settings& settings, const Activation& activation, const at::Tensor& grad,
                         const at::Tensor& codes) {
  at::Tensor grad_x = allocate_gradient(settings, grad);
  run_elementwise(Step::kBackwardFromCodes, activation, settings.order, {grad}, {grad_x}, codes);
  return grad_x;
}

at::Tensor gradient_from_codes(const Context& context, const at::Tensor& grad, bool kernels) {
  const Settings& settings = context.settings;
  const Activation& activation = settings.activation;
  const at::Tensor codes = context.saved[0].contiguous();
  const bool differentiable = at::GradMode::is_enabled();
  if (kernels && !differentiable) return gate_by_codes(settings, activation, grad, codes);
  if (!has_two_slopes(activation)) {
    TORCH_CHECK(!differentiable,
                "strategy='compact' keeps only an 8-bit first derivative, so create_graph=True cannot work; "
                "use strategy='auto'");
    return grad.mul(aten::decode(activation, codes, grad, settings.order));
  }
  // A bit, read as 0 or 1, lies on the same side of the kink as its x did.
  const at::Tensor side =
      kernels ? gate_by_codes(settings, {activation.index, 0}, at::ones({}, grad.options()).expand_as(grad), codes)
              : aten::decode(activation, codes, grad, settings.order);
  return aten::input_gradient(activation, grad, context.stand_in(side, settings.x_edge));
}

at::Tensor gradient_of_x(const Context& context, const at::Tensor& grad) {
  const Settings& settings = context.settings;
  const at::Tensor& kept = context.saved[0];
  if (settings.keep == Keep::kCodes) {
    return gradient_from_codes(context, grad, kernels_can_run_unseen({grad}) && is_ordinary(kept));
  }
  const at::Tensor x = settings.keep == Keep::kCopy ? context.stand_in(kept, settings.x_edge) : kept;
  const bool differentiable = needs_gradient({grad, x});
  if (!kernels_can_run_unseen({grad, x}) || (differentiable && !is<Tanh>(settings.activation))) {
    return aten::input_gradient(settings.activation, grad, x);
  }
  at::Tensor grad_x = context.may_overwrite_copy && !differentiable ? x : allocate_gradient(settings, grad);
  run_elementwise(Step::kBackward, settings.activation, settings.order, {grad, x}, {grad_x});
  if (differentiable) record_tanh_gradient(grad_x, grad, x, settings);
  return grad_x;
}

Tensors gradients(Context& context) {
  const at::Tensor& grad = context.grads[0];
  const int x_edge = context.settings.x_edge;
  Tensors result(2);
  if (!grad.defined()) return result;
  if (context.wanted[x_edge]) result[x_edge] = gradient_of_x(context, grad);
  // The engine sums it over broadcast dimensions and casts it.
  if (context.wanted[1 - x_edge]) result[1 - x_edge] = grad;
  return result;
}

}  // namespace

const BackwardFunction kActResidualBackward{"ActResidualBackward", gradients};

}  // namespace fused_residual
