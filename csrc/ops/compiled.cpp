// The CPU kernels as pure functions, for torch.compile's graphs. _compiled/ has their shapes and their autograd.
//
// The compiler may choose other strides than it traced, so codes end with the order of the dimensions they were taken
// in. Inductor's disk cache holds the strides of these results and outlives an upgrade, so they must not change.
#include <torch/library.h>

#include "../bridge/elementwise.h"
#include "../bridge/norm.h"
#include "../bridge/plain.h"
#include "../options.h"

namespace fused_residual {
namespace {

std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x, const std::optional<at::Tensor>& maybe_residual,
                                           at::ScalarType type, std::string_view name, double parameter,
                                           std::string_view keep) {
  const Activation activation = parse_activation(name, parameter);
  const at::Tensor residual = maybe_residual.value_or(at::Tensor()), none;
  const DimOrder order = dim_order(x);
  const at::Tensor out = allocate_in_order(x.sizes(), order, x.options().dtype(type));
  if (keep == "codes") {
    const at::Tensor codes = allocate_codes(activation, x, x.dim());
    std::copy(order.begin(), order.end(), codes.data_ptr<uint8_t>() + codes.numel() - x.dim());
    run_elementwise(Step::kForwardCoding, activation, order, {x, residual}, {out}, codes);
    return {out, codes};
  }
  const bool copies = keep == "copy";
  const at::Tensor kept = copies ? allocate_in_order(x.sizes(), order, x.options()) : allocate({0}, {1}, x.options());
  run_elementwise(Step::kForward, activation, order, {x, residual}, {out, copies ? kept : none});
  return {out, kept};
}

at::Tensor backward(const at::Tensor& grad, const at::Tensor& kept, at::ScalarType type, std::string_view name,
                    double parameter) {
  const Activation activation = parse_activation(name, parameter);
  const bool from_codes = kept.scalar_type() == at::kByte;
  const DimOrder order = dim_order(from_codes ? grad : kept);
  const at::Tensor grad_x = allocate_in_order(grad.sizes(), order, grad.options().dtype(type));
  if (from_codes) {
    const at::Tensor codes = kept.contiguous();
    const uint8_t* end = codes.const_data_ptr<uint8_t>() + codes.numel();
    run_elementwise(Step::kBackwardFromCodes, activation, DimOrder(end - grad.dim(), end), {grad}, {grad_x}, codes);
  } else {
    run_elementwise(Step::kBackward, activation, order, {grad, kept}, {grad_x});
  }
  return grad_x;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> norm_forward(
    const at::Tensor& x, const std::optional<at::Tensor>& residual, const at::Tensor& weight, const at::Tensor& bias,
    const at::Tensor& running_mean, const at::Tensor& running_var, double momentum, double eps, std::string_view name,
    double parameter) {
  const BatchNorm norm{
      weight.contiguous(), bias.contiguous(), running_mean.clone(), running_var.clone(), true, momentum, eps};
  TORCH_INTERNAL_ASSERT(suits_norm_kernels(x, norm));
  const at::MemoryFormat format = x.suggest_memory_format();
  const auto [out, coefficients] =
      run_norm_forward(run_contiguous(x, format), residual ? run_contiguous(*residual, format) : at::Tensor(), norm,
                       parse_activation(name, parameter));
  return {out, coefficients, norm.running_mean, norm.running_var};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> norm_backward(const at::Tensor& grad, const at::Tensor& x,
                                                             const at::Tensor& coefficients, at::ScalarType type,
                                                             double eps, std::string_view name, double parameter) {
  const at::Tensor dense = run_contiguous(x, x.suggest_memory_format());
  return std::tuple_cat(run_norm_backward(grad, dense, coefficients, true, eps, parse_activation(name, parameter), type,
                                          {true, true, true}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fused_residual, m) {
  const auto define = [&](const char* schema, auto function) {
    m.def(schema, torch::dispatch(c10::DispatchKey::CPU, function), {at::Tag::flexible_layout});
  };
  define(
      "_compiled_forward(Tensor x, Tensor? residual, ScalarType dtype, str activation, float parameter, str keep) -> "
      "(Tensor, Tensor)",
      forward);
  define("_compiled_backward(Tensor grad, Tensor kept, ScalarType dtype, str activation, float parameter) -> Tensor",
         backward);
  define(
      "_compiled_norm_forward(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor running_mean, "
      "Tensor running_var, float momentum, float eps, str activation, float parameter) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      norm_forward);
  define(
      "_compiled_norm_backward(Tensor grad, Tensor x, Tensor coefficients, ScalarType dtype, float eps, "
      "str activation, float parameter) -> (Tensor, Tensor, Tensor)",
      norm_backward);
}

}  // namespace fused_residual
