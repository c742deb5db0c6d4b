// The loops of a BatchNorm job that run once per channel or partial sum, compiled once per instruction set.
#pragma once

#include "kernels.h"

namespace fused_residual::cpu::FR_ISA {

template <class S>
void add_partials(const Partials<S>& given, const Totals& totals) {
  const auto [shifts, firsts, seconds, count, lines] = given;
  const auto add_each = [&, lines = lines](auto sums_of) {
    double *const first_totals = totals.firsts, *const second_totals = totals.seconds;
#pragma omp simd
    for (int64_t line = 0; line < lines; ++line) {
      const Pair<double> sums = sums_of(line);
      first_totals[line] += sums.first;
      second_totals[line] += sums.second;
    }
  };
  if (!shifts) return add_each([=](int64_t i) { return Pair<double>{firsts[i], seconds[i]}; });
  const double* const pivots = totals.pivots;
  add_each([=](int64_t i) { return Partial<S>{count, shifts[i], firsts[i], seconds[i]}.about(pivots[i]); });
}

template <class S>
FR_INLINE void finish_each(const NormJob& job, NormStep step, int64_t first, int64_t channels, const Totals& given) {
  const Totals totals = given;
#pragma omp simd
  for (int64_t i = 0; i < channels; ++i) {
    job.finish<S>(step, first + i, totals.pivots[i], {totals.firsts[i], totals.seconds[i]});
  }
}

// The usual norm gets loops of its own, in which the compiler can settle every branch and so vectorise.
FR_INLINE bool is_usual(const NormJob& job) {
  return job.parameter_dtype == Dtype::kFloat && job.weight && job.bias && job.running_mean && job.running_var;
}

static void finish_channels(const NormJob& given, NormStep step, int64_t first, int64_t channels,
                            const Totals& totals) {
  const NormJob job = given;
  if (job.dtype == Dtype::kDouble) return finish_each<double>(job, step, first, channels, totals);
  if (step == NormStep::kMoments && is_usual(job)) {
    return finish_each<float>(job, NormStep::kMoments, first, channels, totals);
  }
  if (step == NormStep::kGradientSums && job.parameter_dtype == Dtype::kFloat && job.grad_weight && job.grad_bias) {
    return finish_each<float>(job, NormStep::kGradientSums, first, channels, totals);
  }
  finish_each<float>(job, step, first, channels, totals);
}

template <class S>
FR_INLINE void use_each(const NormJob& job, int64_t first, int64_t channels) {
#pragma omp simd
  for (int64_t i = 0; i < channels; ++i) job.use_running_statistics<S>(first + i);
}

static void use_running_statistics(const NormJob& given, int64_t first, int64_t channels) {
  const NormJob job = given;
  if (job.dtype == Dtype::kDouble) return use_each<double>(job, first, channels);
  if (is_usual(job)) return use_each<float>(job, first, channels);  // the same call, compiled without its branches
  use_each<float>(job, first, channels);
}

}  // namespace fused_residual::cpu::FR_ISA
