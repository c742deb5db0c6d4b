#include "aten_formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "../slope_code.h"
#include "allocation.h"

namespace fused_residual::aten {
namespace {

using In = const at::Tensor&;

struct Row {
  bool keeps_result;
  at::Tensor (*value)(In x, double parameter);
  at::Tensor (*gradient)(In grad, In x, double parameter);
};

Row row(Tanh) {
  return {true, [](In x, double) { return x.tanh(); },
          [](In g, In x, double) { return at::tanh_backward(g, x.tanh()); }};
}
Row row(Sigmoid) {
  return {true, [](In x, double) { return x.sigmoid(); },
          [](In g, In x, double) { return at::sigmoid_backward(g, x.sigmoid()); }};
}
Row row(Relu) {
  return {true, [](In x, double) { return x.relu(); },
          [](In g, In x, double) { return at::threshold_backward(g, x, 0); }};
}
Row row(LeakyRelu) {
  return {false, [](In x, double slope) { return at::leaky_relu(x, slope); },
          [](In g, In x, double slope) { return at::leaky_relu_backward(g, x, slope, false); }};
}
Row row(Elu) {
  return {false, [](In x, double alpha) { return at::elu(x, alpha); },
          [](In g, In x, double alpha) { return at::elu_backward(g, alpha, 1, 1, false, x); }};
}
Row row(Silu) {
  // at::silu_backward has no derivative.
  return {false, [](In x, double) { return at::silu(x); },
          [](In g, In x, double) {
            const at::Tensor logistic = x.sigmoid();
            return g * (logistic + at::sigmoid_backward(x, logistic));
          }};
}
Row row(Gelu) {
  return {false, [](In x, double) { return at::gelu(x); }, [](In g, In x, double) { return at::gelu_backward(g, x); }};
}
Row row(GeluTanh) {
  return {false, [](In x, double) { return at::gelu(x, "tanh"); },
          [](In g, In x, double) { return at::gelu_backward(g, x, "tanh"); }};
}

Row row_of(const Activation& activation) {
  return visit_activation(activation.index, [](auto act) { return row(act); });
}

// Gives a value per element, listed in `order`, the shape of `like`.
at::Tensor arrange(const at::Tensor& flat, const at::Tensor& like, at::IntArrayRef order) {
  c10::SymDimVector sizes;
  DimOrder inverse(order.size());
  for (size_t place = 0; place < order.size(); ++place) {
    sizes.push_back(like.sym_size(order[place]));
    inverse[order[place]] = place;
  }
  return flat.narrow_symint(0, 0, like.sym_numel()).view_symint(sizes).permute(inverse);
}

}  // namespace

at::Tensor value(const Activation& activation, const at::Tensor& x) {
  return row_of(activation).value(x, activation.parameter);
}

bool keeps_result(const Activation& activation) { return row_of(activation).keeps_result; }

at::Tensor input_gradient(const Activation& activation, const at::Tensor& grad, const at::Tensor& x) {
  const at::ScalarType type = c10::promoteTypes(grad.scalar_type(), x.scalar_type());
  return row_of(activation).gradient(grad.to(type), x.to(type), activation.parameter);
}

at::Tensor decode(const Activation& activation, const at::Tensor& codes, const at::Tensor& like,
                  at::IntArrayRef order) {
  if (has_two_slopes(activation)) {
    const at::Tensor bits = codes.unsqueeze(1).bitwise_right_shift(at::arange(8, codes.options())).bitwise_and(1);
    return arrange(bits.flatten(), like, order).to(like.scalar_type());
  }
  const SlopeCode code = slope_code(activation);
  const at::Tensor slopes = (codes.to(wide_type(like.scalar_type())) - code.zero) / code.steps;
  return arrange(slopes.masked_fill(codes == kNanCode, NAN), like, order);
}

}  // namespace fused_residual::aten
