// The one autograd node behind all our backward functions, each of which is a pure function of a Context.
//
// torch::autograd::Function is not used: with a side output it fails on views and under compiled autograd.
#pragma once

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "../bridge/allocation.h"
#include "../bridge/tensors.h"
#include "../options.h"

namespace fused_residual {

using Tensors = std::vector<at::Tensor>;

// std::shared_ptr or c10::intrusive_ptr, by torch version.
using NodePointer = decltype(torch::autograd::Edge::function);

// What a backward function knows besides tensors.
struct Settings {
  Activation activation;
  DimOrder order;
  Keep keep = Keep::kInput;
  int x_edge = 0;
  at::ScalarType gradient_type = at::kFloat;
  bool batch_statistics = false;
  double eps = 0;
};

struct Context {
  const Settings& settings;
  const Tensors& grads;  // one per output; undefined stands for zero
  c10::SmallVector<at::Tensor, 4> saved;
  c10::SmallVector<bool, 4> wanted;  // one per edge
  bool may_overwrite_copy = false;   // saved[0] is a Keep::kCopy that nothing will read again
  const torch::autograd::Node* node = nullptr;

  // Makes `values` count as the input behind `edge` in higher derivatives.
  at::Tensor stand_in(const at::Tensor& values, int edge) const;
};

struct BackwardFunction {
  const char* name;
  Tensors (*gradients)(Context& context);  // one per edge
};

bool needs_gradient(TensorRefs inputs);

// Raises if autograd forbids writing over `target`.
void check_writable(const at::Tensor& target, bool needs_gradient);

// Builds a node in steps, because an in-place kernel has to run between them.
class Recorder {
 public:
  // Takes the edges from `inputs` as they are now. A tensor that will be overwritten must come first.
  Recorder(const BackwardFunction& function, Settings settings, TensorRefs inputs);

  void save(const at::Tensor& tensor);
  // A later change to this one raises even under saved-tensor hooks, which switch torch's own check off.
  void save_and_watch(const at::Tensor& tensor);

  void attach_to_new(const at::Tensor& output);
  void attach_to_overwritten(const at::Tensor& target);

 private:
  NodePointer node_;
};

}  // namespace fused_residual
