"""The `inplace` and `strategy` options."""

from typing import Literal

from torch import Tensor

Inplace = bool | Literal["residual"]
Strategy = Literal["auto", "recompute", "save", "compact"]


def check_options(inplace: Inplace, strategy: Strategy) -> None:
    """The C++ operator checks these too, but compiled and unfused calls never reach it."""
    if not isinstance(inplace, bool) and not (isinstance(inplace, str) and inplace == "residual"):
        raise ValueError(f"inplace must be False, True or 'residual', not {inplace!r}")
    if strategy not in ("auto", "recompute", "save", "compact"):
        raise ValueError(f"strategy must be 'auto', 'recompute', 'save' or 'compact', not {strategy!r}")
    if strategy == "recompute" and inplace is True:
        raise ValueError("strategy='recompute' needs x in backward, and inplace=True overwrites it")


def residual_to_overwrite(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise ValueError("inplace='residual' needs a residual")
    return residual
