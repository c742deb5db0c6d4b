#include "options.h"

#include <c10/util/Exception.h>

#include <string>

#include "slope_code.h"

namespace fused_residual {
namespace {

Strategy parse_strategy(std::string_view name) {
  if (name == "auto") return Strategy::kAuto;
  if (name == "recompute") return Strategy::kRecompute;
  if (name == "save") return Strategy::kSave;
  TORCH_CHECK_VALUE(name == "compact", "strategy must be 'auto', 'recompute', 'save' or 'compact', not '", name, "'");
  return Strategy::kCompact;
}

const char* activation_name(int index) {
  return visit_activation(index, [](auto act) { return act.kName; });
}

}  // namespace

Activation parse_activation(std::string_view name, double parameter) {
  for (int index = 0; index < kActivationCount; ++index) {
    if (name == activation_name(index)) return {index, parameter};
  }
  TORCH_CHECK_VALUE(false, "unknown activation '", name, "'");
}

Options parse_options(std::string_view activation, double parameter, Target target, std::string_view strategy) {
  const Options options{parse_activation(activation, parameter), target, parse_strategy(strategy)};
  TORCH_CHECK_VALUE(options.strategy != Strategy::kRecompute || target != Target::kInput,
                    "strategy='recompute' needs x in backward, and inplace=True overwrites it; "
                    "use strategy='save', or inplace='residual'");
  if (options.strategy == Strategy::kCompact) {
    const SlopeRange range = slope_range(options.activation);
    TORCH_CHECK_VALUE(range.high - range.low <= kWidestSlopeRange && !std::isnan(parameter),
                      "strategy='compact' holds derivatives in a range of width ", kWidestSlopeRange, " at most, and ",
                      activation, " with parameter ", parameter, " exceeds it; use strategy='save'");
  }
  return options;
}

}  // namespace fused_residual
