from torch import Tensor

# The two operators return None if an argument is not a plain tensor or a known option, or if a torch function mode is active.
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
def check_strategy(activation: str, parameter: float, strategy: str, /) -> None: ...
def cpu_instruction_set() -> str: ...
