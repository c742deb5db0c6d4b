// The public operators' string options, parsed.
#pragma once

#include <optional>
#include <string_view>

#include "activations.h"

namespace fused_residual {

// Where the result goes.
enum class Target { kNew, kInput, kResidual };

enum class Strategy { kAuto, kRecompute, kSave, kCompact };

// What forward leaves for backward.
enum class Keep { kNothing, kInput, kCopy, kCodes };

struct Options {
  Activation activation;
  Target target = Target::kNew;
  Strategy strategy = Strategy::kAuto;
};

Activation parse_activation(std::string_view name, double parameter);

// Raises ValueError for an unknown name or a combination that cannot work.
Options parse_options(std::string_view activation, double parameter, Target target, std::string_view strategy);

}  // namespace fused_residual
