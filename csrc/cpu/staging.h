// Presents a chunk of an operand of any strides or dtype as a plain array of the job's dtype.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "buffer.h"

namespace fused_residual::cpu {

inline int64_t whole_blocks(int64_t count) { return ceil_div(count, kBlock) * kBlock; }

// Elements of the loop. Only the last chunk of a job has a part of a block.
struct Chunk {
  int64_t begin, count;
};

class Stage {
 public:
  // Short enough to stay in the first-level cache, unless an operand is transposed. That one needs a band of many rows,
  // or each of its cache lines would be fetched for a single element.
  static int64_t chunk_length(const ElementwiseJob& job) {
    const auto is_transposed = [](const Operand& operand) { return operand.strides[0] > 1 && operand.strides[1] == 1; };
    if (job.dims == 1) return kShortChunk;
    if (std::ranges::none_of(job.inputs, is_transposed) && std::ranges::none_of(job.outputs, is_transposed)) {
      return kShortChunk;
    }
    const int64_t width = job.sizes[0];
    const int64_t rows = std::min(job.sizes[1], kLargestSquare * ceil_div(kLeastBand, kLargestSquare * width));
    return whole_blocks(std::clamp(rows * width, kShortChunk, kMostBand));
  }

  void open(const ElementwiseJob& job, const Operand& operand, int64_t longest_chunk) {
    job_ = &job;
    operand_ = &operand;
    bytes_ = whole_blocks(longest_chunk) * size_of(job.dtype);
  }

  // The chunk's values, padded to whole blocks.
  void* read(Chunk chunk) {
    void* const array = locate(chunk);
    if (!is_staged_ || holds_constant_) return array;
    for_each_rectangle(chunk, kernels().copy(operand_->dtype, job_->dtype));
    const int64_t padding = whole_blocks(chunk.count) - chunk.count;
    std::memset(advance(array, job_->dtype, chunk.count), 0, padding * size_of(job_->dtype));
    holds_constant_ = std::all_of(operand_->strides, operand_->strides + job_->dims, std::logical_not());
    return array;
  }

  // The operand's own memory if that is such an array already, and else the buffer.
  void* locate(Chunk chunk) {
    is_staged_ = !is_array(chunk);
    if (!is_staged_) return address_of(chunk.begin);
    if (!buffer_) buffer_ = bytes_ <= sizeof short_buffer_ ? short_buffer_ : band_.allocate(bytes_);
    return buffer_;
  }

  bool is_staged() const { return is_staged_; }

  // Moves what was written at `locate(chunk)` to its place.
  void write_back(Chunk chunk) const {
    if (!is_staged_) return;
    const CopyKernel copy = kernels().copy(job_->dtype, operand_->dtype);
    for_each_rectangle(chunk,
                       [&](Grid own, Grid staged, int64_t rows, int64_t columns) { copy(staged, own, rows, columns); });
  }

 private:
  static constexpr int64_t kShortChunk = 2048, kLeastBand = 1 << 14, kMostBand = 1 << 20;

  void* address_of(int64_t index) const {
    int64_t offset = 0;
    for (int dim = 0; dim + 1 < job_->dims; ++dim) {
      offset += index % job_->sizes[dim] * operand_->strides[dim];
      index /= job_->sizes[dim];
    }
    return advance(operand_->data, operand_->dtype, offset + index * operand_->strides[job_->dims - 1]);
  }

  bool is_array(Chunk chunk) const {
    if (operand_->dtype != job_->dtype || operand_->strides[0] != 1 || chunk.count % kBlock != 0) return false;
    int64_t run = job_->sizes[0];
    for (int dim = 1; dim < job_->dims && operand_->strides[dim] == run; ++dim) run *= job_->sizes[dim];
    return run == job_->numel || chunk.begin % run + chunk.count <= run;
  }

  // Calls `copy(operand's grid, buffer's grid, rows, columns)` on rectangles that cover the chunk.
  template <class Copy>
  void for_each_rectangle(Chunk chunk, Copy copy) const {
    const int64_t width = job_->sizes[0];
    const auto rectangle = [&](int64_t done, int64_t rows, int64_t columns) {
      copy(Grid{address_of(chunk.begin + done), operand_->strides[1], operand_->strides[0]},
           Grid{advance(buffer_, job_->dtype, done), width, 1}, rows, columns);
      return rows * columns;
    };
    for (int64_t done = 0; done < chunk.count;) {
      const int64_t index = chunk.begin + done, column = index % width, rest_of_row = width - column;
      const int64_t rows_left = job_->dims > 1 ? job_->sizes[1] - index / width % job_->sizes[1] : 1;
      const int64_t rows = std::min((chunk.count - done) / width, rows_left - (column > 0));
      if (rows == 0) {
        done += rectangle(done, 1, std::min(rest_of_row, chunk.count - done));
      } else {
        // Rows' worth of elements that start within a row are two rectangles, the second one row lower.
        done += rectangle(done, rows, rest_of_row) + (column > 0 ? rectangle(done + rest_of_row, rows, column) : 0);
      }
    }
  }

  const ElementwiseJob* job_;
  const Operand* operand_;
  size_t bytes_;
  bool is_staged_ = false, holds_constant_ = false;
  void* buffer_ = nullptr;
  Buffer<char> band_;
  alignas(kCacheLine) char short_buffer_[kShortChunk * sizeof(double)];
};

}  // namespace fused_residual::cpu
