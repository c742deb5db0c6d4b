"""Prints csrc/cpu/polynomials.h: near-minimax coefficients for the CPU maths."""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 60
TAIL_SCALE = mp.mpf(1) / 4
POWER_STEPS = 16


def expm1_ratio(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) / r - 1) / r if abs(r) > 1e-20 else mp.mpf(1) / 2


def tanh_ratio(square: mp.mpf) -> mp.mpf:
    r = mp.sqrt(square)
    return (mp.tanh(r) / r - 1) / square


def tail_ratio(t: mp.mpf) -> mp.mpf:
    a = (1 / t - 1) / TAIL_SCALE
    return mp.ncdf(-a) * mp.exp(a * a / 2) / t


def fit(name: str, function: Callable[[mp.mpf], mp.mpf], interval: list[mp.mpf], terms: int, scalar: str) -> None:
    coefficients = mp.chebyfit(function, interval, terms)
    digits, suffix = (9, "f") if scalar == "float" else (17, "")
    listed = ", ".join(f"{float(c):.{digits}e}{suffix}" for c in coefficients)
    print(f"  static constexpr {scalar} {name}[] = {{{listed}}};")


def main() -> None:
    print("// Written by scripts/fit_polynomials.py. Highest power first.")
    print("//   kExpm1: expm1(r) = r (1 + r P(r)) for |r| <= ln(2) / 2")
    print("//   kShortExpm1: the same for |r| <= ln(2) / 16, in float")
    print("//   kTanh:  tanh(r) = r (1 + r^2 P(r^2)) for |r| <= ln(2) / 4")
    print("//   kTail:  Phi(-a) = exp(-a^2 / 2) t P(t), where t = 1 / (1 + kTailScale a)")
    print("#pragma once\n\nnamespace fused_residual::cpu {\n")
    print(f"inline constexpr double kTailScale = {TAIL_SCALE};\n")
    fractions = (mp.mpf(step) / POWER_STEPS for step in range(POWER_STEPS))
    bends = ", ".join(str(int(mp.nint((2**f - 1 - f) * 2**23))) for f in fractions)
    print(f"// 2^f - (1 + f) in units of a float's last place, for f = 0, 1/{POWER_STEPS}, 2/{POWER_STEPS} and so on.")
    print(f"inline constexpr int kPowerBends[] = {{{bends}}};\n\ntemplate <class Scalar>\nstruct Polynomials;")
    reach = mp.log(2) / 2
    for scalar, terms, tail_end in (("float", (5, 3, 9), 13.5), ("double", (11, 7, 23), 38)):
        print(f"\ntemplate <>\nstruct Polynomials<{scalar}> {{")
        fit("kExpm1", expm1_ratio, [-reach, reach], terms[0], scalar)
        if scalar == "float":
            fit("kShortExpm1", expm1_ratio, [-reach / 8, reach / 8], 2, scalar)
        fit("kTanh", tanh_ratio, [mp.mpf(0), (reach / 2) ** 2], terms[1], scalar)
        fit("kTail", tail_ratio, [1 / (1 + TAIL_SCALE * tail_end), mp.mpf(1)], terms[2], scalar)
        print("};")
    print("\n}  // namespace fused_residual::cpu")


if __name__ == "__main__":
    main()
