"""Prints csrc/coefficients.h: near-minimax polynomials for exp, tanh and the normal distribution."""

import mpmath as mp

mp.mp.dps = 60
POWER_STEPS = 16


def expm1_ratio(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) / r - 1) / r if abs(r) > 1e-20 else mp.mpf(1) / 2


def tanh_ratio(square: mp.mpf) -> mp.mpf:
    r = mp.sqrt(square)
    return (mp.tanh(r) / r - 1) / square


def fit_tail(end: int, degree: int) -> tuple[list[mp.mpf], list[mp.mpf]]:
    """Lawson's reweighted least squares. The error may grow with a^2, as that from rounding exp's argument does."""
    points = [end * mp.sin(mp.pi / 2 * share) ** 3 for share in mp.linspace(0, 1, 12 * degree)]
    values = [mp.ncdf(-a) * mp.exp(a * a / 2) for a in points]
    weights = [mp.mpf(1)] * len(points)
    below = [mp.mpf(1)]
    for _ in range(30):
        rows = []
        for a, value, weight in zip(points, values, weights, strict=True):
            scale = mp.sqrt(weight) / (value * mp.polyval(below, a) * (1 + a * a / 2))
            powers = [scale * a**power for power in range(degree, -1, -1)]
            rows.append([*powers, *(-value * power for power in powers), value * a * powers[0]])
        solution = list(mp.lu_solve(mp.matrix([row[:-1] for row in rows]), [row[-1] for row in rows]))
        above, below = solution[: degree + 1], [mp.mpf(1), *solution[degree + 1 :]]
        weights = [
            weight * abs(mp.polyval(above, a) / mp.polyval(below, a) / value - 1) / (1 + a * a / 2)
            for a, value, weight in zip(points, values, weights, strict=True)
        ]
        weights = [weight / max(weights) for weight in weights]
    return above, below


def declare(name: str, coefficients: list[mp.mpf], scalar: str) -> None:
    digits, suffix = (9, "f") if scalar == "float" else (17, "")
    listed = ", ".join(f"{float(c):.{digits}e}{suffix}" for c in coefficients)
    print(f"  static constexpr {scalar} {name}[] = {{{listed}}};")


def main() -> None:
    print("// Written by scripts/fit_polynomials.py. Highest power first.")
    print("//   kExpm1: expm1(r) = r (1 + r P(r)) for |r| <= ln(2) / 2")
    print("//   kShortExpm1: the same for |r| <= ln(2) / 16, in float")
    print("//   kTanh:  tanh(r) = r (1 + r^2 P(r^2)) for |r| <= ln(2) / 4")
    print("//   kTailAbove, kTailBelow: Phi(-a) = exp(-a^2 / 2) P(a) / Q(a) for a >= 0, until that underflows")
    print("#pragma once\n\nnamespace fused_residual {\n")
    fractions = (mp.mpf(step) / POWER_STEPS for step in range(POWER_STEPS))
    bends = ", ".join(str(int(mp.nint((2**f - 1 - f) * 2**23))) for f in fractions)
    print(f"// 2^f - (1 + f) in units of a float's last place, for f = 0, 1/{POWER_STEPS}, 2/{POWER_STEPS} and so on.")
    print(f"inline constexpr int kPowerBends[] = {{{bends}}};\n\ntemplate <class Scalar>\nstruct Polynomials;")
    reach = mp.log(2) / 2
    for scalar, terms, tail_degree, tail_end in (("float", (5, 3), 3, 14), ("double", (11, 7), 8, 38)):
        print(f"\ntemplate <>\nstruct Polynomials<{scalar}> {{")
        declare("kExpm1", mp.chebyfit(expm1_ratio, [-reach, reach], terms[0]), scalar)
        if scalar == "float":
            declare("kShortExpm1", mp.chebyfit(expm1_ratio, [-reach / 8, reach / 8], 2), scalar)
        declare("kTanh", mp.chebyfit(tanh_ratio, [mp.mpf(0), (reach / 2) ** 2], terms[1]), scalar)
        above, below = fit_tail(tail_end, tail_degree)
        declare("kTailAbove", above, scalar)
        declare("kTailBelow", below, scalar)
        print("};")
    print("\n}  // namespace fused_residual")


if __name__ == "__main__":
    main()
