// The second and third derivatives of tanh, one kernel each: a physics-informed network needs both in every step.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "../bridge/aten_formulas.h"
#include "../bridge/elementwise.h"
#include "backward.h"

namespace fused_residual {
namespace {

template <class StepT>
Tensors with_aten(const Settings& settings, Tensors inputs) {
  for (at::Tensor& input : inputs) {
    if (!input.defined()) input = at::zeros_like(inputs[0]);
  }
  const at::Tensor slope = aten::input_gradient(settings.activation, at::ones_like(inputs[0]), inputs[0]);
  Tensors outputs(StepT::kOutputs);
  StepT::combine(inputs.data(), inputs[0].tanh(), slope, outputs.data());
  return outputs;
}

// Each gradient has the dtype of the saved tensor that it belongs to.
Tensors allocate_wanted(const Context& context) {
  Tensors result(context.wanted.size());
  for (size_t edge = 0; edge < result.size(); ++edge) {
    const at::Tensor& input = context.saved[edge];
    if (context.wanted[edge]) result[edge] = allocate_in_order(input.sizes(), context.settings.order, input.options());
  }
  return result;
}

// The edges and the saved tensors are both `inputs`, with x first.
void record(const BackwardFunction& function, const Settings& settings, TensorRefs inputs, const Tensors& outputs) {
  Recorder recorder(function, {settings.activation, settings.order}, inputs);
  recorder.save_and_watch(*inputs.begin());
  std::for_each(inputs.begin() + 1, inputs.end(), [&](const at::Tensor& input) { recorder.save(input); });
  for (const at::Tensor& output : outputs) recorder.attach_to_new(output);
}

Tensors third_order(Context& context) {
  const Settings& settings = context.settings;
  const at::Tensor &x = context.saved[0], &g = context.saved[1], &h = context.saved[2];
  const at::Tensor &a = context.grads[0], &b = context.grads[1];
  if (!a.defined() && !b.defined()) return Tensors(3);
  if (!kernels_can_run_unseen({x, g, h, a, b}) || needs_gradient({x, g, h, a, b})) {
    return with_aten<TanhThirdOrder>(settings, {x, g, h, a, b});
  }
  Tensors result = allocate_wanted(context);
  run_elementwise(Step::kTanhThirdOrder, settings.activation, settings.order, {x, g, h, a, b},
                  {result[0], result[1], result[2]});
  return result;
}

const BackwardFunction kThirdOrder{"TanhResidualThirdOrder", third_order};

Tensors second_order(Context& context) {
  const Settings& settings = context.settings;
  const at::Tensor &x = context.saved[0], &g = context.saved[1], &h = context.grads[0];
  if (!h.defined()) return Tensors(2);
  if (!kernels_can_run_unseen({x, g, h})) return with_aten<TanhSecondOrder>(settings, {x, g, h});
  Tensors result = allocate_wanted(context);
  run_elementwise(Step::kTanhSecondOrder, settings.activation, settings.order, {x, g, h}, {result[0], result[1]});
  if (needs_gradient({x, g, h})) record(kThirdOrder, settings, {x, g, h}, result);
  return result;
}

const BackwardFunction kSecondOrder{"TanhResidualSecondOrder", second_order};

}  // namespace

void record_tanh_gradient(const at::Tensor& grad_x, const at::Tensor& grad, const at::Tensor& x,
                          const Settings& settings) {
  record(kSecondOrder, settings, {x, grad}, {grad_x});
}

}  // namespace fused_residual
