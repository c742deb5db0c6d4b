#include "node.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace fused_residual {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

// A saved-tensor hook, or an assignment to `.data`, can put any tensor in the place of a saved one, and the kernels
// trust what they are given.
struct Saved {
  explicit Saved(const at::Tensor& tensor) : variable(tensor, /*is_output=*/false) {
    if (!tensor.defined()) return;
    sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
    type = tensor.scalar_type();
    device = tensor.device();
  }

  at::Tensor unpack(const char* owner) const {
    at::Tensor tensor = variable.unpack();
    if (!tensor.defined()) return tensor;
    TORCH_CHECK(tensor.sizes().equals(sizes), owner, " saved a tensor of shape ", at::IntArrayRef(sizes),
                " and got back one of shape ", tensor.sizes(),
                ", from a saved-tensor hook or an assignment to .data. To replace x before backward, use "
                "strategy='save'");
    return tensor.scalar_type() == type && tensor.device() == device ? tensor : tensor.to(device, type);
  }

  autograd::SavedVariable variable;
  at::DimVector sizes;
  at::ScalarType type = at::kFloat;
  at::Device device = at::kCPU;
};

class FusedNode : public autograd::Node {
 public:
  FusedNode(const BackwardFunction& function, Settings settings, autograd::edge_list edges)
      : Node(std::move(edges)), function_(function), settings_(std::move(settings)) {}

  std::string name() const override { return function_.name; }

  void save(const at::Tensor& tensor, bool watch) {
    saved_.emplace_back(tensor);
    if (watch && saved_.back().variable.has_hooks()) {
      watched_ = autograd::impl::version_counter(tensor);
      watched_version_ = watched_.current_version();
    }
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Saved& saved : saved_) saved.variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    check_watched();
    args.collect(name());
    args.collect(settings_.activation.index);
    args.collect(settings_.activation.parameter);
    args.collect(at::IntArrayRef(settings_.order));
    args.collect(static_cast<int>(settings_.keep));
    args.collect(settings_.x_edge);
    args.collect(settings_.gradient_type);
    args.collect(settings_.batch_statistics);
    args.collect(settings_.eps);
    for (const Saved& saved : saved_) args.collect(saved.variable, /*is_output=*/false);
  }

  // Compiled autograd traces the function later, on fake tensors, where it takes its ATen form.
  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& swap) override {
    for (Saved& saved : saved_) swap.before(saved.variable);
    std::vector<c10::IValue> arguments;
    for (const Saved& saved : saved_) {
      const at::Tensor tensor = saved.variable.unpack();
      arguments.push_back(tensor.defined() ? c10::IValue(tensor) : c10::IValue());
    }
    const auto functional = [function = function_, settings = settings_, wanted = wanted_edges()](
                                const Tensors& incoming, const std::vector<c10::IValue>& saved) {
      Context context{settings, incoming, {}, wanted};
      for (const c10::IValue& value : saved) context.saved.push_back(value.isNone() ? at::Tensor() : value.toTensor());
      return function.gradients(context);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::vector<at::TypePtr> schema(arguments.size(), at::OptionalType::ofTensor());
    const std::string bound = compiler->bind_function(swap.get_py_compiler(), name(), functional, schema,
                                                      /*is_custom_function=*/true, /*is_traceable=*/true);
    const c10::IValue metadata = compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
        compiled::get_input_metadata(next_edges()));
    Tensors result =
        compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads, arguments, metadata);
    for (Saved& saved : saved_) swap.after(saved.variable);
    return result;
  }

 protected:
  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    Context context{settings_, grads, {}, wanted_edges(), false, this};
    for (const Saved& saved : saved_) context.saved.push_back(saved.unpack(function_.name));
    check_watched();
    if (settings_.keep == Keep::kCopy && !autograd::get_current_graph_task_keep_graph() &&
        !saved_[0].variable.has_hooks()) {
      saved_[0].variable.reset_data();
      const at::Tensor& copy = context.saved[0];
      context.may_overwrite_copy = copy.use_count() == 1 && copy.storage().use_count() == 1;
    }
    return function_.gradients(context);
  }

 private:
  c10::SmallVector<bool, 4> wanted_edges() const {
    c10::SmallVector<bool, 4> wanted;
    for (size_t edge = 0; edge < num_outputs(); ++edge) wanted.push_back(task_should_compute_output(edge));
    return wanted;
  }

  void check_watched() const {
    if (!watched_.enabled()) return;
    TORCH_CHECK(watched_.current_version() == watched_version_,
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "the input x of ",
                name(), " is at version ", watched_.current_version(), "; expected version ", watched_version_,
                " instead. Leave x unchanged until backward, or have the activation keep a copy with strategy='save'.");
  }

  const BackwardFunction function_;
  const Settings settings_;
  c10::SmallVector<Saved, 1> saved_;
  c10::VariableVersion watched_{c10::VariableVersion::DISABLED};
  uint32_t watched_version_ = 0;
};

template <class Pointer = NodePointer>
Pointer make_node(const BackwardFunction& function, Settings settings, autograd::edge_list edges) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    // torch's deleter, found through its argument, frees long chains without recursion.
    using Base = typename Pointer::element_type;
    return Pointer(new FusedNode(function, std::move(settings), std::move(edges)),
                   [](Base* node) { deleteNode(node); });
  } else {
    using Fused = std::conditional_t<sizeof(Pointer) != 0, FusedNode, void>;  // not compiled for shared_ptr
    return c10::make_intrusive<Fused>(function, std::move(settings), std::move(edges));
  }
}

FusedNode& fused(const NodePointer& node) { return static_cast<FusedNode&>(*node); }

const BackwardFunction kStandInBackward{"StandInBackward", [](Context& context) { return context.grads; }};

}  // namespace

at::Tensor Context::stand_in(const at::Tensor& values, int edge) const {
  if (!node || !at::GradMode::is_enabled() || !node->next_edge(edge).is_valid()) return values;
  at::Tensor alias = values.variable_data();
  autograd::set_history(alias, make_node(kStandInBackward, {}, {node->next_edge(edge)}));
  return alias;
}

bool needs_gradient(TensorRefs inputs) {
  return at::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& tensor) {
           return tensor.defined() && tensor.requires_grad();
         });
}

void check_writable(const at::Tensor& target, bool needs_gradient) { autograd::check_inplace(target, needs_gradient); }

Recorder::Recorder(const BackwardFunction& function, Settings settings, TensorRefs inputs) {
  autograd::edge_list edges;
  edges.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    edges.push_back(input.defined() ? autograd::impl::gradient_edge(input) : autograd::Edge());
  }
  node_ = make_node(function, std::move(settings), std::move(edges));
}

void Recorder::save(const at::Tensor& tensor) { fused(node_).save(tensor, false); }
void Recorder::save_and_watch(const at::Tensor& tensor) { fused(node_).save(tensor, true); }
void Recorder::attach_to_new(const at::Tensor& output) { autograd::set_history(output, node_); }
void Recorder::attach_to_overwritten(const at::Tensor& target) { autograd::rebase_history(target, node_); }

}  // namespace fused_residual
