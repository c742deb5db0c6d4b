// Each activation and its derivative, once. V is a CPU vector or the scalar of a CUDA thread; `parameter` is the
// activation's one setting, where it has one.
#pragma once

#include <tuple>
#include <utility>

#include "polynomial.h"

namespace fused_residual {

struct SlopeRange {
  double low, high;
};

// A smooth activation has `value`, `slope` and `slope_range`.
template <class Act>
struct Smooth {
  static constexpr bool kTwoSlopes = false;

  // Good to 8 bits, for an activation that can get that more cheaply from its value.
  template <class V>
  static FR_INLINE V coarse_slope(V x, V /*value*/, V parameter) {
    return Act::slope(x, parameter);
  }
};

// One with two slopes has `value`, the bit `passes` that tells which slope applies, and `gate`, which applies it.
struct TwoSlopes {
  static constexpr bool kTwoSlopes = true;
};

struct Tanh : Smooth<Tanh> {
  static constexpr const char* kName = "tanh";
  static SlopeRange slope_range(double) { return {0, 1}; }

  template <class V>
  static FR_INLINE V value(V x, V) {
    return hyperbolic_tangent(x);
  }
  // Not 1 - tanh^2, which cancels to 0 in saturation.
  template <class V>
  static FR_INLINE V slope(V x, V) {
    const V decay = exp_nonpositive(minus_abs(x + x));
    const V mean = mul_add(decay, V(0.5), V(0.5));
    return divide(decay, mean * mean);
  }
  template <class V>
  static FR_INLINE V coarse_slope(V, V value, V) {
    return mul_add(-value, value, V(1));
  }
  // These two take tensors as well.
  template <class V>
  static FR_INLINE V second_derivative(const V& value, const V& slope) {
    return value * slope * -2;
  }
  template <class V>
  static FR_INLINE V third_derivative(const V& slope) {
    return slope * (slope * -6 + 4);
  }
};

struct Sigmoid : Smooth<Sigmoid> {
  static constexpr const char* kName = "sigmoid";
  static SlopeRange slope_range(double) { return {0, 0.25}; }

  template <class V>
  static FR_INLINE V value(V x, V) {
    return logistic(x);
  }
  // Not value (1 - value), which cancels to 0 in saturation.
  template <class V>
  static FR_INLINE V slope(V x, V) {
    const V decay = exp_nonpositive(minus_abs(x));
    const V sum = decay + V(1);
    return divide(decay, sum * sum);
  }
  template <class V>
  static FR_INLINE V coarse_slope(V, V value, V) {
    return mul_add(-value, value, value);
  }
};

struct Relu : TwoSlopes {
  static constexpr const char* kName = "relu";

  template <class V>
  static FR_INLINE V value(V x, V) {
    return at_least(x, V(0));
  }
  // As in stock PyTorch, the gradient passes at a NaN.
  template <class V>
  static FR_INLINE auto passes(V x) {
    return !(x <= V(0));
  }
  template <class V, class Bit>
  static FR_INLINE V gate(Bit passes, V grad, V) {
    return select(passes, grad, V(0));
  }
};

struct LeakyRelu : TwoSlopes {
  static constexpr const char* kName = "leaky_relu";

  template <class V>
  static FR_INLINE V value(V x, V negative_slope) {
    return gate(passes(x), x, negative_slope);
  }
  template <class V>
  static FR_INLINE auto passes(V x) {
    return V(0) < x;
  }
  template <class V, class Bit>
  static FR_INLINE V gate(Bit passes, V grad, V negative_slope) {
    return select(passes, grad, grad * negative_slope);
  }
};

struct Elu : Smooth<Elu> {
  static constexpr const char* kName = "elu";
  static SlopeRange slope_range(double alpha) { return {alpha < 0 ? alpha : 0, alpha > 1 ? alpha : 1}; }

  template <class V>
  static FR_INLINE V value(V x, V alpha) {
    return select(V(0) < x, x, alpha * expm1_nonpositive(at_most(x, V(0))));
  }
  template <class V>
  static FR_INLINE V slope(V x, V alpha) {
#ifdef __CUDA_ARCH__
    if (x != x) return 1;  // as stock's does on a GPU; on a CPU it is NaN
#endif
    return select(V(0) < x, V(1), alpha * exp_nonpositive(at_most(x, V(0))));
  }
  template <class V>
  static FR_INLINE V coarse_slope(V x, V value, V alpha) {
    return select(V(0) < x, V(1), value + alpha);
  }
};

struct Silu : Smooth<Silu> {
  static constexpr const char* kName = "silu";
  static SlopeRange slope_range(double) { return {-0.1, 1.1}; }

  template <class V>
  static FR_INLINE V value(V x, V) {
    return x * logistic(x);
  }
  template <class V>
  static FR_INLINE V slope(V x, V) {
    const V share = logistic(x);
    return mul_add(x * share, V(1) - share, share);
  }
};

struct Gelu : Smooth<Gelu> {
  static constexpr const char* kName = "gelu";
  static constexpr double kPeakDensity = 0.3989422804014327;  // 1 / sqrt(2 pi)
  static SlopeRange slope_range(double) { return {-0.13, 1.13}; }

  // Not from erfc, which takes a GPU twice the instructions and shares no exp with the slope.
  template <class V>
  static FR_INLINE V normal_cdf(V x) {
    using Fits = Polynomials<typename ScalarOf<V>::type>;
    const V minus_a = at_least(minus_abs(x), V(-40));  // the tail is 0 from here, and the polynomials must stay finite
    const V ratio = divide(polynomial<Fits::kTailAbove, -1>(minus_a), polynomial<Fits::kTailBelow, -1>(minus_a));
    const V tail = ratio * exp_nonpositive(x * x * V(-0.5));
    return select(x < V(0), tail, V(1) - tail);
  }
  template <class V>
  static FR_INLINE V value(V x, V) {
    return x * normal_cdf(x);
  }
  template <class V>
  static FR_INLINE V slope(V x, V) {
    return mul_add(x * V(kPeakDensity), exp_nonpositive(x * x * V(-0.5)), normal_cdf(x));
  }
};

// (1 + tanh(u)) / 2 is logistic(2u), which does not cancel for negative x.
struct GeluTanh : Smooth<GeluTanh> {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr double kLinear = 4 * Gelu::kPeakDensity;
  static constexpr double kCubic = 0.044715 * kLinear;
  static SlopeRange slope_range(double) { return {-0.13, 1.13}; }

  template <class V>
  static FR_INLINE V share(V x) {
    return logistic(x * mul_add(x * x, V(kCubic), V(kLinear)));
  }
  template <class V>
  static FR_INLINE V value(V x, V) {
    return x * share(x);
  }
  template <class V>
  static FR_INLINE V slope(V x, V) {
    const V part = share(x);
    return mul_add(x * part * (V(1) - part), mul_add(x * x, V(3 * kCubic), V(kLinear)), part);
  }
};

using Activations = std::tuple<Tanh, Sigmoid, Relu, LeakyRelu, Elu, Silu, Gelu, GeluTanh>;
inline constexpr int kActivationCount = std::tuple_size_v<Activations>;

struct Activation {
  int index = 0;  // into Activations
  double parameter = 0;
};

template <int kIndex = 0, class Visitor>
auto visit_activation(int index, Visitor visitor) {
  if constexpr (kIndex + 1 < kActivationCount) {
    if (index != kIndex) return visit_activation<kIndex + 1>(index, visitor);
  }
  return visitor(std::tuple_element_t<kIndex, Activations>{});
}

template <class Act>
bool is(const Activation& activation) {
  return visit_activation(activation.index, [](auto act) { return std::is_same_v<decltype(act), Act>; });
}

inline bool has_two_slopes(const Activation& activation) {
  return visit_activation(activation.index, [](auto act) { return act.kTwoSlopes; });
}

template <class Act, class V>
FR_INLINE V input_gradient(V grad, V x, V parameter) {
  if constexpr (Act::kTwoSlopes) {
    return Act::gate(Act::passes(x), grad, parameter);
  } else {
    return grad * Act::slope(x, parameter);
  }
}

}  // namespace fused_residual
