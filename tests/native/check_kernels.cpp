// Compares the CPU kernels, or the simulated grid in their place, with plain loops in double. Buffers have their exact
// size, so a sanitizer sees any stray access.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <string>
#include <vector>

#include "../../csrc/cuda/divisor.h"
#include "../../csrc/elementwise.h"
#include "../../csrc/norm.h"

using namespace fused_residual;

namespace {

constexpr Dtype kDtypes[] = {Dtype::kFloat, Dtype::kDouble, Dtype::kBFloat16, Dtype::kHalf};
std::mt19937 generator(0);
std::string current_case;
int64_t comparisons = 0;

constexpr std::align_val_t kAlignment{64};  // that of torch's tensors

struct FreeAligned {
  void operator()(char* memory) const { operator delete[](memory, kAlignment); }
};

struct Array {
  Dtype dtype;
  std::unique_ptr<char[], FreeAligned> memory;
  void* data;

  // `lead` elements are skipped, which misaligns the rest.
  Array(Dtype dtype, int64_t count, int lead = 0, double mean = 0, double deviation = 1.5)
      : dtype(dtype),
        memory(new (kAlignment) char[(count + lead) * size_of(dtype)]),
        data(memory.get() + lead * size_of(dtype)) {
    std::normal_distribution<double> normal(mean, deviation);
    for (int64_t i = 0; i < count; ++i) write_as(data, dtype, i, normal(generator));
  }
  double operator[](int64_t index) const { return read_as<double>(data, dtype, index); }
};

double tolerance(Dtype dtype) {
  return dtype == Dtype::kDouble ? 1e-12 : dtype == Dtype::kFloat ? 4e-6 : dtype == Dtype::kHalf ? 6e-4 : 4e-3;
}

void expect_near(const char* what, double actual, double expected, double allowed) {
  ++comparisons;
  if (std::abs(actual - expected) <= allowed * (1 + std::abs(expected))) return;
  std::printf("%s, %s: got %.9g, expected %.9g\n", current_case.c_str(), what, actual, expected);
  std::exit(1);
}

enum Layout { kDense, kMisaligned, kInPlace, kNoSecondInput, kStrided, kMixedDtypes, kBias, kLayoutCount };

template <class StepT>
void check_elementwise(ElementwiseJob job, Dtype dtype, Layout layout, int64_t width) {
  // 19 rows are enough to transpose in vectors.
  const int64_t rows = layout == kBias ? 3 : layout != kStrided ? 1 : width < 100 ? 19 : 3;
  const bool mixed = layout == kMixedDtypes || layout == kBias;
  job.dims = layout == kBias ? 3 : layout == kStrided ? 2 : 1;
  job.sizes[0] = width;
  job.sizes[1] = rows;
  job.sizes[2] = layout == kBias ? 2 : 1;
  job.numel = width * rows * job.sizes[2];
  job.dtype = mixed && dtype != Dtype::kDouble ? Dtype::kFloat : dtype;

  std::vector<Array> arrays;
  const auto offset = [&](const Operand& operand, int64_t i) {
    return i % width * operand.strides[0] + i / width % rows * operand.strides[1] +
           i / width / rows * operand.strides[2];
  };
  const auto place = [&](Operand& operand, int kind) {
    // Transposed, broadcast along rows, or with gaps between the rows.
    const int64_t strided[][3] = {{rows, 1}, {1, 0}, {1, width + 2}};
    const int64_t dense[] = {1, width, width * rows}, bias[] = {0, 1, 0};
    const int64_t* strides = layout == kStrided ? strided[kind] : layout == kBias && kind == 1 ? bias : dense;
    std::copy_n(strides, job.dims, operand.strides);
    operand.dtype = mixed && kind == 1 ? Dtype::kFloat : dtype;
    operand.data = arrays.emplace_back(operand.dtype, 1 + offset(operand, job.numel - 1), layout == kMisaligned).data;
  };
  const auto at = [&](const Operand& operand, int64_t i) {
    return operand.data ? read_as<double>(operand.data, operand.dtype, offset(operand, i)) : -0.0;
  };
  for (int k = 0; k < (layout == kNoSecondInput ? 1 : StepT::kInputs); ++k) place(job.inputs[k], k % 3);
  for (int k = 0; k < (layout == kNoSecondInput ? 1 : StepT::kOutputs); ++k) place(job.outputs[k], 2);
  if (layout == kInPlace) job.outputs[0] = job.inputs[0];
  std::vector<uint8_t> code_memory(code_bytes(StepT::kCodes, job.numel) + (layout == kMisaligned));
  for (uint8_t& code : code_memory) code = generator() % kNanCode;
  uint8_t* const codes = code_memory.data() + (layout == kMisaligned);
  if (StepT::kCodes != Codes::kNone) job.codes = codes;

  std::vector<Element<double>> expected(job.numel);
  for (int64_t i = 0; i < job.numel; ++i) {
    Element<double>& e = expected[i];
    for (int k = 0; k < StepT::kInputs; ++k) e.in[k] = at(job.inputs[k], i);
    if (StepT::kCodes == Codes::kReadBits) e.bit = codes[i / 8] >> i % 8 & 1;
    if (StepT::kCodes == Codes::kReadBytes) e.byte = codes[i];
    StepT::apply(e, job.constants<double>());
  }
  cpu::run(job);
  for (int64_t i = 0; i < job.numel; ++i) {
    // The higher orders add up products of their inputs, whose rounding errors are relative to those products.
    double allowed = tolerance(dtype);
    for (int k = 1; k < StepT::kInputs && StepT::kInputs > 2; ++k) allowed *= std::fmax(1, std::abs(expected[i].in[k]));
    for (int k = 0; k < StepT::kOutputs; ++k) {
      if (job.outputs[k].data) expect_near("output", at(job.outputs[k], i), expected[i].out[k], allowed);
    }
    if (StepT::kCodes == Codes::kWriteBits) expect_near("bit", codes[i / 8] >> i % 8 & 1, expected[i].bit, 0);
    if (StepT::kCodes == Codes::kWriteBytes) expect_near("byte", codes[i] + 0.5 - expected[i].byte, 0, 0.501);
  }
}

void check_elementwise(const Activation& activation, Dtype dtype) {
  const Step last = is<Tanh>(activation) ? Step::kTanhThirdOrder : Step::kBackwardFromCodes;
  for (int step = 0; step <= static_cast<int>(last); ++step) {
    for (int layout = 0; layout < kLayoutCount; ++layout) {
      for (const int64_t width : {1, 7, 8, 31, 64, 77, 2059}) {
        current_case = "activation " + std::to_string(activation.index) + ", dtype " + std::to_string(int(dtype)) +
                       ", step " + std::to_string(step) + ", layout " + std::to_string(layout) + ", width " +
                       std::to_string(width);
        ElementwiseJob job;
        job.step = static_cast<Step>(step);
        job.activation = activation;
        job.code = slope_code(activation);
        visit_step(job.step, activation,
                   [&](auto chosen) { check_elementwise<decltype(chosen)>(job, dtype, Layout(layout), width); });
      }
    }
  }
}

struct NormShape {
  int64_t outer, channels, inner;
  int lead;
};

template <class Act>
void check_norm(const Activation& activation, Dtype dtype, NormShape shape, bool training) {
  const auto [outer, channels, inner, lead] = shape;
  const Dtype wide = dtype == Dtype::kDouble ? dtype : Dtype::kFloat;
  const int64_t numel = outer * channels * inner, count = outer * inner;
  const Array x(dtype, numel, lead, 3), residual(dtype, numel), grad(dtype, numel), out(dtype, numel),
      grad_x(dtype, numel);
  const Array weight(wide, channels), bias(wide, channels), grad_weight(wide, channels), grad_bias(wide, channels);
  const Array running_mean(wide, channels, 0, 3), running_var(wide, channels, 0, 2, 0.1);
  std::vector<Array> coefficients;
  std::vector<Pair<double>> before;
  for (int64_t c = 0; c < channels; ++c) before.push_back({running_mean[c], running_var[c]});

  NormJob job{activation, dtype, wide, outer, channels, inner, training, 1e-5, 0.25, x.data, residual.data, out.data};
  for (void*& row : job.coefficients) row = coefficients.emplace_back(wide, channels).data;
  job.weight = weight.data;
  job.bias = bias.data;
  job.running_mean = running_mean.data;
  job.running_var = running_var.data;
  cpu::run(job, Direction::kForward);
  job.other = grad.data;
  job.out = grad_x.data;
  job.grad_weight = grad_weight.data;
  job.grad_bias = grad_bias.data;
  cpu::run(job, Direction::kBackward);

  for (int64_t c = 0; c < channels; ++c) {
    const auto index = [&, channels = channels, inner = inner](int64_t i) {
      return (i / inner * channels + c) * inner + i % inner;
    };
    double mean = before[c].first, variance = before[c].second;
    if (training) {
      mean = variance = 0;
      for (int64_t i = 0; i < count; ++i) mean += x[index(i)] / count;
      for (int64_t i = 0; i < count; ++i) variance += std::pow(x[index(i)] - mean, 2) / count;
      expect_near("mean", running_mean[c], 0.75 * before[c].first + 0.25 * mean, tolerance(wide));
      expect_near("variance", running_var[c], 0.75 * before[c].second + 0.25 * variance * count / (count - 1),
                  tolerance(wide));
    }
    const double deviation = std::sqrt(variance + job.eps), allowed = tolerance(dtype) + 10 * tolerance(wide);
    const auto normed = [&](int64_t i) { return (x[index(i)] - mean) / deviation; };
    const auto grad_normed = [&](int64_t i) {
      return input_gradient<Act>(grad[index(i)], normed(i) * weight[c] + bias[c], activation.parameter);
    };
    double sum = 0, weighted = 0;
    for (int64_t i = 0; i < count; ++i) {
      sum += grad_normed(i);
      weighted += grad_normed(i) * normed(i);
    }
    expect_near("grad_bias", grad_bias[c], sum, tolerance(wide) * 4 * std::sqrt(count));
    expect_near("grad_weight", grad_weight[c], weighted, tolerance(wide) * 4 * std::sqrt(count));
    for (int64_t i = 0; i < count; ++i) {
      const double value = Act::value(normed(i) * weight[c] + bias[c], activation.parameter);
      const double correction = training ? (sum + normed(i) * weighted) / count : 0;
      expect_near("result", out[index(i)], value + residual[index(i)], allowed);
      expect_near("grad_x", grad_x[index(i)], (grad_normed(i) - correction) * weight[c] / deviation, allowed);
    }
  }
}

void check_norm(const Activation& activation, Dtype dtype) {
  std::vector<NormShape> shapes{{5, 1, 1},  {301, 3, 1},   {70, 40, 1}, {9, 32, 1, 1}, {3, 5, 49},
                                {11, 3, 4}, {4, 2, 72, 1}, {19, 3, 72}, {17, 8, 9}};
  if (is<Tanh>(activation)) {
    shapes.insert(shapes.end(),
                  {{2, 2, 8200}, {9000, 8, 1}, {170, 18, 49}, {37, 64, 1}, {6, 4, 96}, {1, 2, 16448}, {7, 4, 512}});
    shapes.insert(shapes.end(), {{3, 300, 16}, {12, 4099, 1}, {34, 160, 26}});  // few rows, many columns
  }
  for (const NormShape& shape : shapes) {
    for (const bool training : {true, false}) {
      current_case = "activation " + std::to_string(activation.index) + ", dtype " + std::to_string(int(dtype)) +
                     ", norm of " + std::to_string(shape.outer) + "x" + std::to_string(shape.channels) + "x" +
                     std::to_string(shape.inner) + (training ? ", training" : ", eval");
      visit_activation(activation.index,
                       [&](auto act) { check_norm<decltype(act)>(activation, dtype, shape, training); });
    }
  }
}

// Stride 0 reads one element for all, and a stride of 2^31 + 1 puts the second output past every 32-bit offset.
// calloc leaves the pages between untouched.
void check_far_offsets() {
  current_case = "far offsets";
  constexpr int64_t kFar = (int64_t{1} << 31) + 1;
  const Array x(Dtype::kHalf, 1);
  void* far = std::calloc(kFar + 1, 2);
  ElementwiseJob job{Step::kForward, {}, {}, Dtype::kHalf, 1, 2, {2}};
  job.inputs[0] = {x.data, Dtype::kHalf, {0}};
  job.outputs[0] = {far, Dtype::kHalf, {kFar}};
  cpu::run(job);
  expect_near("output", read_as<double>(far, Dtype::kHalf, kFar), std::tanh(x[0]), tolerance(Dtype::kHalf));
  std::free(far);
}

// No tensor here is large enough to reach the upper bits.
void check_divisor() {
  current_case = "divisor";
  std::mt19937_64 random(0);
  for (int bits = 0; bits < 63; ++bits) {
    const uint64_t power = uint64_t{1} << bits;
    for (const uint64_t divisor : {power, power + 1, 2 * power - 1, power + random() % power}) {
      const uint64_t last = INT64_MAX / divisor * divisor;
      for (const uint64_t dividend : {divisor - 1, divisor, last - 1, last, uint64_t{INT64_MAX}, random() >> 1}) {
        expect_near("difference", cuda::Divisor(divisor).into(dividend) - dividend / divisor, 0, 0);
      }
    }
  }
}

}  // namespace

int main() {
  for (int index = 0; index < kActivationCount; ++index) {
    for (const Dtype dtype : kDtypes) {
      check_elementwise({index, 0.75}, dtype);
      check_norm({index, 0.75}, dtype);
    }
  }
  check_far_offsets();
  check_divisor();
  std::printf("%lld values agree\n", static_cast<long long>(comparisons));
}
