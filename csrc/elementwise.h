// What each elementwise kernel does to one element, and how a whole job is described to the CPU and CUDA loops.
#pragma once

#include "slope_code.h"

namespace fused_residual {

inline constexpr int kMaxInputs = 5;
inline constexpr int kMaxOutputs = 3;
inline constexpr int kMaxDims = 12;

// The side stream of a step: a bit or a byte per element, in the order of the loop. Bits fill a byte from the lowest.
enum class Codes { kNone, kWriteBits, kReadBits, kWriteBytes, kReadBytes };

FR_INLINE int64_t code_bytes(Codes codes, int64_t elements) {
  return codes == Codes::kWriteBits || codes == Codes::kReadBits ? ceil_div(elements, 8) : elements;
}

// An absent input reads as -0, which changes no sum. An absent output is dropped.
template <class V>
struct Element {
  V in[kMaxInputs], out[kMaxOutputs];
  decltype(V() < V()) bit;
  V byte;  // truncated when stored
};

template <class S>
struct Constants {
  S parameter, steps, step_size, zero;
};

template <int kIn, int kOut, Codes kSide = Codes::kNone>
struct Arity {
  static constexpr int kInputs = kIn, kOutputs = kOut;
  static constexpr Codes kCodes = kSide;
  static constexpr bool kCopiesInput = false;  // the last output is the first input, so a loop may just move its bits
};

// (x, residual) -> (result, copy of x)
template <class Act>
struct Forward : Arity<2, 2> {
  static constexpr bool kCopiesInput = true;

  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>& c) {
    e.out[0] = Act::value(e.in[0], V(c.parameter)) + e.in[1];
    e.out[1] = e.in[0];
  }
};

// (x, residual) -> (result), codes
template <class Act>
struct ForwardCoding : Arity<2, 1, Act::kTwoSlopes ? Codes::kWriteBits : Codes::kWriteBytes> {
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>& c) {
    const V value = Act::value(e.in[0], V(c.parameter));
    e.out[0] = value + e.in[1];
    if constexpr (Act::kTwoSlopes) {
      e.bit = Act::passes(e.in[0]);
    } else {
      const V code = mul_add(Act::coarse_slope(e.in[0], value, V(c.parameter)), V(c.steps), V(c.zero + S(0.5)));
      e.byte = at_most(V(kNanCode), code);  // in this order, a NaN gives kNanCode
    }
  }
};

// (grad, x) -> (grad_x)
template <class Act>
struct Backward : Arity<2, 1> {
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>& c) {
    e.out[0] = input_gradient<Act>(e.in[0], e.in[1], V(c.parameter));
  }
};

// (grad), codes -> (grad_x)
template <class Act>
struct BackwardFromBits : Arity<1, 1, Codes::kReadBits> {
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>& c) {
    e.out[0] = Act::gate(e.bit, e.in[0], V(c.parameter));
  }
};

struct BackwardFromBytes : Arity<1, 1, Codes::kReadBytes> {
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>& c) {
    e.out[0] = e.in[0] * select(e.byte < V(kNanCode), (e.byte - V(c.zero)) * V(c.step_size), V(NAN));
  }
};

// The backward of Backward<Tanh>: (x, g, h) -> (d/dx, d/dg) of h g tanh'(x).
struct TanhSecondOrder : Arity<3, 2> {
  template <class V>
  static FR_INLINE void combine(const V* in, const V& value, const V& slope, V* out) {
    const V &g = in[1], &h = in[2];
    out[0] = h * g * Tanh::second_derivative(value, slope);
    out[1] = h * slope;
  }
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>&) {
    combine(e.in, Tanh::value(e.in[0], V(0)), Tanh::slope(e.in[0], V(0)), e.out);
  }
};

// The backward of TanhSecondOrder: (x, g, h, a, b) -> (d/dx, d/dg, d/dh) of a h g tanh''(x) + b h tanh'(x).
struct TanhThirdOrder : Arity<5, 3> {
  template <class V>
  static FR_INLINE void combine(const V* in, const V& value, const V& slope, V* out) {
    const V &g = in[1], &h = in[2], &a = in[3], &b = in[4];
    const V second = Tanh::second_derivative(value, slope);
    out[0] = h * (a * g * Tanh::third_derivative(slope) + b * second);
    out[1] = a * h * second;
    out[2] = a * g * second + b * slope;
  }
  template <class V, class S>
  static FR_INLINE void apply(Element<V>& e, const Constants<S>&) {
    combine(e.in, Tanh::value(e.in[0], V(0)), Tanh::slope(e.in[0], V(0)), e.out);
  }
};

enum class Step { kForward, kForwardCoding, kBackward, kBackwardFromCodes, kTanhSecondOrder, kTanhThirdOrder };

template <class Visitor>
auto visit_step(Step step, const Activation& activation, Visitor visitor) {
  if (step == Step::kTanhSecondOrder) return visitor(TanhSecondOrder{});
  if (step == Step::kTanhThirdOrder) return visitor(TanhThirdOrder{});
  return visit_activation(activation.index, [&](auto act) {
    using Act = decltype(act);
    if (step == Step::kForward) return visitor(Forward<Act>{});
    if (step == Step::kForwardCoding) return visitor(ForwardCoding<Act>{});
    if (step == Step::kBackward) return visitor(Backward<Act>{});
    return visitor(std::conditional_t<Act::kTwoSlopes, BackwardFromBits<Act>, BackwardFromBytes>{});
  });
}

struct Operand {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat;
  int64_t strides[kMaxDims] = {};  // in elements
};

// Dimension 0 is the innermost. An output may be the very memory of an input, but may not overlap one otherwise.
struct ElementwiseJob {
  Step step;
  Activation activation;
  SlopeCode code;
  Dtype dtype;  // that of all operands if they agree, else float or double
  int dims;
  int64_t numel, sizes[kMaxDims];
  Operand inputs[kMaxInputs], outputs[kMaxOutputs];
  uint8_t* codes = nullptr;

  // Whether every operand is a plain array of `dtype`.
  bool is_dense() const {
    bool dense = dims == 1;
    for (const Operand& input : inputs) dense = dense && is_array(input);
    for (const Operand& output : outputs) dense = dense && is_array(output);
    return dense;
  }

  template <class S>
  FR_INLINE Constants<S> constants() const {
    return {S(activation.parameter), S(code.steps), S(1) / S(code.steps), S(code.zero)};
  }

 private:
  bool is_array(const Operand& operand) const {
    return !operand.data || (operand.dtype == dtype && operand.strides[0] == 1);
  }
};

namespace cpu {
void run(const ElementwiseJob& job);
}
namespace cuda {
void run(const ElementwiseJob& job, int device);
}

}  // namespace fused_residual
