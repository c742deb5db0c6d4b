"""The `inplace` and `strategy` options."""

from typing import Literal

Inplace = bool | Literal["residual"]
Strategy = Literal["auto", "recompute", "save", "compact"]

# The values of Target in csrc/options.h.
NEW, OVER_X, OVER_RESIDUAL = range(3)


def target_of(inplace: Inplace) -> int:
    if inplace is False:
        return NEW
    if inplace is True:
        return OVER_X
    if isinstance(inplace, str) and inplace == "residual":
        return OVER_RESIDUAL
    raise ValueError(f"inplace must be False, True or 'residual', not {inplace!r}")


def check_strategy(strategy: Strategy, target: int) -> None:
    """The C++ operator checks this too, but compiled and unfused calls never reach it."""
    if strategy not in ("auto", "recompute", "save", "compact"):
        raise ValueError(f"strategy must be 'auto', 'recompute', 'save' or 'compact', not {strategy!r}")
    if strategy == "recompute" and target == OVER_X:
        raise ValueError("strategy='recompute' needs x in backward, and inplace=True overwrites it")
