// The work of one thread of an elementwise kernel, and the grid that covers a job. It compiles for the host as well.
#pragma once

#include "../elementwise.h"
#include "pack.h"

namespace fused_residual::cuda {

// A thread owns whole bytes of the side stream, so no two write the same byte.
template <class StepT>
inline constexpr int kLeastLanes = StepT::kCodes == Codes::kWriteBits || StepT::kCodes == Codes::kReadBits ? 8 : 1;

// Computes kLanes elements from `first` on, of which `count` exist. `Access` moves their operands.
template <class StepT, class S, int kLanes, class Access>
FR_INLINE void compute_lanes(const Constants<S>& constants, uint8_t* codes, int64_t first, int count, Access& access) {
  constexpr Codes kCodes = StepT::kCodes;
  using Bytes = Pack<uint8_t, kLanes>;
  Bytes bytes{};
  uint32_t bits = 0;
  if constexpr (kCodes == Codes::kReadBits) bits = codes[first / 8];
  if constexpr (kCodes == Codes::kReadBytes) bytes = *reinterpret_cast<const Bytes*>(codes + first);
  FR_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    if (lane >= count) break;
    Element<S> e;
    access.read(lane, e.in);
    e.bit = bits >> lane & 1;
    e.byte = bytes.lane[lane];
    StepT::apply(e, constants);
    access.write(lane, e.out);
    if constexpr (kCodes == Codes::kWriteBits) bits |= uint32_t{e.bit} << lane;
    if constexpr (kCodes == Codes::kWriteBytes) bytes.lane[lane] = static_cast<uint8_t>(e.byte);
  }
  if constexpr (kCodes == Codes::kWriteBits) codes[first / 8] = bits;
  if constexpr (kCodes == Codes::kWriteBytes) bytes.store(codes, first);
}

// Aligned arrays of one dtype. Threads past the last whole pack take the tail.
template <class StepT, class T>
struct DenseThread {
  using S = Wide<T>;
  static constexpr int kTailLanes = kLeastLanes<StepT>;
  static constexpr int kLanes = kPackLanes<T> > kTailLanes ? kPackLanes<T> : kTailLanes;

  const void* inputs[StepT::kInputs];
  void* outputs[StepT::kOutputs];
  uint8_t* codes;
  int64_t numel;
  Constants<S> constants;

  explicit DenseThread(const ElementwiseJob& job) : codes(job.codes), numel(job.numel), constants(job.constants<S>()) {
    for (int k = 0; k < StepT::kInputs; ++k) inputs[k] = job.inputs[k].data;
    for (int k = 0; k < StepT::kOutputs; ++k) outputs[k] = job.outputs[k].data;
  }

  int64_t threads() const { return numel / kLanes + ceil_div(numel % kLanes, kTailLanes); }

  FR_INLINE void operator()(int64_t thread) const {
    const int64_t packs = numel / kLanes;
    if (thread < packs) {
      const int64_t first = thread * kLanes;
      Packs access;
      FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) access.in[k] = Pack<T, kLanes>::load(inputs[k], first);
      compute_lanes<StepT, S, kLanes>(constants, codes, first, kLanes, access);
      FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) {
        if (outputs[k]) access.out[k].store(outputs[k], first);
      }
      return;
    }
    const int64_t first = packs * kLanes + (thread - packs) * kTailLanes;
    if (first >= numel) return;
    Singles access{*this, first};
    compute_lanes<StepT, S, kTailLanes>(constants, codes, first, numel - first, access);
  }

  struct Packs {
    Pack<T, kLanes> in[StepT::kInputs], out[StepT::kOutputs];

    FR_INLINE void read(int lane, S* values) const {
      FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) values[k] = in[k].lane[lane];
    }
    FR_INLINE void write(int lane, const S* values) {
      FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) out[k].lane[lane] = values[k];
    }
  };

  struct Singles {
    const DenseThread& job;
    int64_t first;

    FR_INLINE void read(int lane, S* values) const {
      FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) {
        values[k] = Pack<T, 1>::load(job.inputs[k], first + lane).lane[0];
      }
    }
    FR_INLINE void write(int lane, const S* values) const {
      FR_UNROLL for (int k = 0; k < StepT::kOutputs; ++k) {
        if (job.outputs[k]) static_cast<T*>(job.outputs[k])[first + lane] = values[k];
      }
    }
  };
};

// Any strides, alignment and mix of dtypes.
template <class StepT, class S>
struct StridedThread {
  static constexpr int kLanes = kLeastLanes<StepT>;
  static constexpr int kOperands = StepT::kInputs + StepT::kOutputs;

  Operand operands[kOperands];
  uint8_t* codes;
  int dims;
  int64_t numel, sizes[kMaxDims];
  Constants<S> constants;

  explicit StridedThread(const ElementwiseJob& job)
      : codes(job.codes), dims(job.dims), numel(job.numel), constants(job.constants<S>()) {
    for (int k = 0; k < StepT::kInputs; ++k) operands[k] = job.inputs[k];
    for (int k = 0; k < StepT::kOutputs; ++k) operands[StepT::kInputs + k] = job.outputs[k];
    for (int dim = 0; dim < dims; ++dim) sizes[dim] = job.sizes[dim];
  }

  int64_t threads() const { return ceil_div(numel, kLanes); }

  FR_INLINE void operator()(int64_t thread) const {
    const int64_t first = thread * kLanes;
    if (first >= numel) return;
    Cursor cursor{*this, first, {}};
    compute_lanes<StepT, S, kLanes>(constants, codes, first, numel - first < kLanes ? numel - first : kLanes, cursor);
  }

  struct Cursor {
    const StridedThread& job;
    int64_t first, offsets[kOperands];

    FR_INLINE void read(int lane, S* values) {
      uint64_t index = first + lane;
      FR_UNROLL for (int k = 0; k < kOperands; ++k) offsets[k] = 0;
      FR_NO_UNROLL for (int dim = 0; dim < job.dims; ++dim) {
        const uint64_t outer = dim + 1 < job.dims ? index / job.sizes[dim] : 0;
        const int64_t position = index - outer * job.sizes[dim];
        FR_UNROLL for (int k = 0; k < kOperands; ++k) offsets[k] += position * job.operands[k].strides[dim];
        index = outer;
      }
      FR_UNROLL for (int k = 0; k < StepT::kInputs; ++k) {
        const Operand& input = job.operands[k];
        values[k] = input.data ? read_as<S>(input.data, input.dtype, offsets[k]) : S(-0.0);
      }
    }
    FR_INLINE void write(int, const S* values) const {
      FR_UNROLL for (int k = StepT::kInputs; k < kOperands; ++k) {
        const Operand& output = job.operands[k];
        if (output.data) write_as(output.data, output.dtype, offsets[k], values[k - StepT::kInputs]);
      }
    }
  };
};

// Calls `launch(body)` once; `body(t)` is the work of thread t, and does nothing from `body.threads()` on.
template <class Launch>
void plan(const ElementwiseJob& job, Launch launch) {
  bool packed = job.is_dense() && is_pack_aligned(job.codes);
  for (const Operand& input : job.inputs) packed = packed && is_pack_aligned(input.data);
  for (const Operand& output : job.outputs) packed = packed && is_pack_aligned(output.data);
  visit_step(job.step, job.activation, [&](auto step) {
    visit_dtype(job.dtype, [&](auto t) {
      if (packed) {
        launch(DenseThread<decltype(step), decltype(t)>(job));
      } else {
        launch(StridedThread<decltype(step), Wide<decltype(t)>>(job));
      }
    });
  });
}

}  // namespace fused_residual::cuda
