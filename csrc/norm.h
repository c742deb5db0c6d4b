// activation(batch_norm(x)) + residual: what is done to one element and to one channel, on any device.
#pragma once

#include "activations.h"

namespace fused_residual {

// Per-channel numbers, each a row of Wide<T>. Forward fills the first four rows, which backward keeps.
enum Coefficient { kMean, kScale, kBias, kVariance, kCentredFactor, kOffset, kCoefficientCount };
inline constexpr int kKeptCoefficients = kCentredFactor;

// A map step returns one value per element. A summing step returns two, to be added up per channel.
template <class V>
struct Pair {
  V first, second;

  FR_INLINE Pair operator+(const Pair& other) const { return {first + other.first, second + other.second}; }
};

template <int kRows, bool kIsSum>
struct NormArity {
  static constexpr int kCoefficients = kRows;
  static constexpr bool kSums = kIsSum;
};

// Moments about a shift near the data, held in the place of the mean, so that a large mean cancels nothing.
struct ShiftedMoments : NormArity<1, true> {
  template <class V>
  static FR_INLINE Pair<V> apply(V x, V, const V* c, V) {
    const V centred = x - c[kMean];
    return {centred, centred * centred};
  }
};

template <class Act>
struct NormForward : NormArity<3, false> {
  template <class V>
  static FR_INLINE V apply(V x, V residual, const V* c, V parameter) {
    return Act::value(mul_add(x - c[kMean], c[kScale], c[kBias]), parameter) + residual;
  }
};

template <class Act>
struct NormGradientSums : NormArity<3, true> {
  template <class V>
  static FR_INLINE Pair<V> apply(V x, V grad, const V* c, V parameter) {
    const V centred = x - c[kMean];
    const V grad_normed = input_gradient<Act>(grad, mul_add(centred, c[kScale], c[kBias]), parameter);
    return {grad_normed, grad_normed * centred};
  }
};

// With running statistics, which do not depend on x.
template <class Act>
struct NormBackwardFrozen : NormArity<3, false> {
  template <class V>
  static FR_INLINE V apply(V x, V grad, const V* c, V parameter) {
    return NormGradientSums<Act>::apply(x, grad, c, parameter).first * c[kScale];
  }
};

template <class Act>
struct NormBackward : NormArity<kCoefficientCount, false> {
  template <class V>
  static FR_INLINE V apply(V x, V grad, const V* c, V parameter) {
    return NormBackwardFrozen<Act>::apply(x, grad, c, parameter) + mul_add(x - c[kMean], c[kCentredFactor], c[kOffset]);
  }
};

enum class NormStep { kMoments, kForward, kGradientSums, kBackwardFrozen, kBackward };

template <class Visitor>
auto visit_norm_step(NormStep step, const Activation& activation, Visitor visitor) {
  if (step == NormStep::kMoments) return visitor(ShiftedMoments{});
  return visit_activation(activation.index, [&](auto act) {
    using Act = decltype(act);
    if (step == NormStep::kForward) return visitor(NormForward<Act>{});
    if (step == NormStep::kGradientSums) return visitor(NormGradientSums<Act>{});
    if (step == NormStep::kBackwardFrozen) return visitor(NormBackwardFrozen<Act>{});
    return visitor(NormBackward<Act>{});
  });
}

// The sums of a summing step over some of a channel's elements. The alignment lets a GPU move them in one access.
template <class S>
struct alignas(16) Partial {
  S count, shift, first, second;

  // The same sums about another shift. Gradient sums have shift 0 throughout, and come back as they are.
  template <class Sum>
  FR_INLINE Pair<Sum> about(Sum pivot) const {
    const Sum distance = shift - pivot;
    return {first + count * distance, second + distance * (Sum(2) * first + count * distance)};
  }
};

// x is dense, as [outer, channels, inner]. channels_last has inner == 1.
struct NormJob {
  Activation activation;
  Dtype dtype, parameter_dtype;
  int64_t outer, channels, inner;
  bool batch_statistics;
  double eps, momentum = 0;
  const void* x;
  const void* other = nullptr;  // the residual, or the incoming gradient
  void* out = nullptr;          // the result, or the gradient of x
  void* coefficients[kCoefficientCount] = {};
  const void *weight = nullptr, *bias = nullptr;
  void *running_mean = nullptr, *running_var = nullptr, *grad_weight = nullptr, *grad_bias = nullptr;

  int64_t numel() const { return outer * channels * inner; }
  FR_INLINE double count() const { return static_cast<double>(outer * inner); }

  template <class S>
  FR_INLINE S& coefficient(int row, int64_t channel) const {
    return static_cast<S*>(coefficients[row])[channel];
  }

  template <class S>
  FR_INLINE void use_running_statistics(int64_t channel) const {
    set_statistics<S>(channel, read(running_mean, channel, 0), read(running_var, channel, 1));
  }

  // Takes a channel's totals of a summing step.
  template <class S>
  FR_INLINE void finish(NormStep step, int64_t channel, double pivot, Pair<double> sums) const {
    if (step == NormStep::kMoments) {
      finish_statistics<S>(channel, pivot, sums);
    } else {
      finish_gradients<S>(channel, sums);
    }
  }

 private:
  FR_INLINE double read(const void* vector, int64_t channel, double absent) const {
    return vector ? read_as<double>(vector, parameter_dtype, channel) : absent;
  }

  FR_INLINE void blend_into(void* running, int64_t channel, double value) const {
    if (!running) return;
    write_as(running, parameter_dtype, channel, momentum * value + (1 - momentum) * read(running, channel, 0));
  }

  template <class S>
  FR_INLINE void set_statistics(int64_t channel, double mean, double variance) const {
    coefficient<S>(kMean, channel) = mean;
    coefficient<S>(kVariance, channel) = variance;
    coefficient<S>(kScale, channel) = read(weight, channel, 1) / ::sqrt(variance + eps);
    coefficient<S>(kBias, channel) = read(bias, channel, 0);
  }

  template <class S>
  FR_INLINE void finish_statistics(int64_t channel, double pivot, Pair<double> sums) const {
    const double offset = sums.first * (1 / count());  // in a loop, a reciprocal is worked out once
    const double squares = at_least(sums.second - sums.first * offset, 0.0);
    set_statistics<S>(channel, pivot + offset, squares * (1 / count()));
    blend_into(running_mean, channel, pivot + offset);
    blend_into(running_var, channel, squares * (1 / (count() - 1)));
  }

  template <class S>
  FR_INLINE void finish_gradients(int64_t channel, Pair<double> sums) const {
    const double precision = 1 / (coefficient<S>(kVariance, channel) + eps);
    if (grad_weight) write_as(grad_weight, parameter_dtype, channel, sums.second * ::sqrt(precision));
    if (grad_bias) write_as(grad_bias, parameter_dtype, channel, sums.first);
    const double share = -coefficient<S>(kScale, channel) * (1 / count());
    coefficient<S>(kCentredFactor, channel) = share * sums.second * precision;
    coefficient<S>(kOffset, channel) = share * sums.first;
  }
};

// The order of the passes. A Device has `sum(step)`, which also finishes each channel, `map(step)` and
// `use_running_statistics()`.
enum class Direction { kForward, kBackward };

template <class Device>
void run_norm_passes(const NormJob& job, Direction direction, Device&& device) {
  if (direction == Direction::kForward) {
    job.batch_statistics ? device.sum(NormStep::kMoments) : device.use_running_statistics();
    device.map(NormStep::kForward);
    return;
  }
  if (job.batch_statistics || job.grad_weight || job.grad_bias) device.sum(NormStep::kGradientSums);
  if (job.out) device.map(job.batch_statistics ? NormStep::kBackward : NormStep::kBackwardFrozen);
}

namespace cpu {
void run(const NormJob& job, Direction direction);
}
namespace cuda {
void run(const NormJob& job, Direction direction, int device);
}

}  // namespace fused_residual
