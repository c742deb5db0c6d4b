from torch import Tensor

# The two operators return None for anything but plain tensors and known options, and under a torch function mode.
def act_residual(
    x: object, residual: object, kernel: tuple[str, float], inplace: object, strategy: object, /
) -> Tensor | None: ...
def norm_act_residual(
    x: object,
    residual: object,
    weight: object,
    bias: object,
    running_mean: object,
    running_var: object,
    batch_statistics: bool,
    momentum: float,
    eps: float,
    activation: str,
    parameter: float,
    /,
) -> Tensor | None: ...
def increment(counter: object, /) -> bool: ...
def check_strategy(activation: str, parameter: float, strategy: str, /) -> None: ...
def cpu_instruction_set() -> str: ...
