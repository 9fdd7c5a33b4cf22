"""Fits the polynomials of codegen/llvm/math.cpp, and prints codegen/llvm/math_coefficients.h.

    .venv/bin/python tools/fit_math.py > codegen/llvm/math_coefficients.h

Each fit minimises the largest error that it causes in the final result, by Lawson's algorithm: least squares,
repeated with more weight wherever the error was large. The coefficients are then rounded one at a time, and
the later ones are fitted again to make up for it.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from mpmath import mp

Real: TypeAlias = Any  # An mpmath number.

mp.dps = 80
NODES = 160
ROUNDS = 20
PRECISION = {"f32": 24, "f64": 53}


@dataclass(frozen=True)
class Fit:
    name: str
    formula: str
    target: Callable[[Real], Real]
    # The result's relative error for each unit of error in the polynomial.
    weight: Callable[[Real, int], Real]
    interval: Callable[[int], tuple[Real, Real]]
    degrees: dict[str, int]


def of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda z: function(mp.sqrt(z))


# The intervals are a little wider than the reductions need, because those round too.
EXP_INTERVAL = (-mp.mpf("0.3467"), mp.mpf("0.3467"))
TRIG_INTERVAL = (0, mp.mpf("0.79") ** 2)

FITS = [
    Fit(
        "kExp",
        "exp(r) = 1 + r + r^2 P(r) for |r| <= log(2) / 2",
        target=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r, _: r**2 / mp.exp(r),
        interval=lambda _: EXP_INTERVAL,
        degrees={"f32": 4, "f64": 9},
    ),
    Fit(
        "kExpm1",
        "expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2",
        target=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r, _: r**2 / abs(mp.expm1(r)),
        interval=lambda _: EXP_INTERVAL,
        degrees={"f32": 5, "f64": 10},
    ),
    Fit(
        "kLog",
        "log(1 + f) = f + f^2 P(f) for sqrt(1/2) <= 1 + f <= sqrt(2)",
        target=lambda f: (mp.log1p(f) - f) / f**2,
        weight=lambda f, _: f**2 / abs(mp.log1p(f)),
        interval=lambda _: (-mp.mpf("0.2929"), mp.mpf("0.4143")),
        degrees={"f32": 8, "f64": 20},
    ),
    Fit(
        "kAtanh",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2) for |s| <= 3 - sqrt(8)",
        target=of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        weight=lambda z, _: z**2 / 2 * 745,  # pow multiplies the error by |y log x|, which is at most this.
        interval=lambda _: (0, mp.mpf("0.1716") ** 2),
        degrees={"f64": 7},
    ),
    Fit(
        "kErf",
        "erf(x) = x + x P(x^2) for |x| <= 1",
        target=of_square(lambda x: mp.erf(x) / x - 1),
        weight=lambda z, _: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        interval=lambda _: (0, 1),
        degrees={"f32": 6, "f64": 12},
    ),
    Fit(
        "kLogErfc",
        "log(erfc(1 + t)) = P(t) for 0 <= t <= 3 (f32) or 5 (f64), where erf has rounded to 1",
        target=lambda t: mp.log(mp.erfc(1 + t)),
        # Without the floor the fit would stray so far at the end that errors stop being proportional.
        weight=lambda t, bits: max(mp.erfc(1 + t) / mp.erf(1 + t), mp.ldexp(4, -bits)),
        interval=lambda bits: (0, 3 if bits == PRECISION["f32"] else 5),
        degrees={"f32": 6, "f64": 16},
    ),
    Fit(
        "kSin",
        "sin(r) = r + r^3 P(r^2) for |r| <= 0.79",
        target=of_square(lambda r: (mp.sin(r) - r) / r**3),
        weight=lambda z, _: z / mp.sinc(mp.sqrt(z)),
        interval=lambda _: TRIG_INTERVAL,
        degrees={"f32": 2, "f64": 5},
    ),
    Fit(
        "kCos",
        "cos(r) = 1 + r^2 P(r^2) for |r| <= 0.79",
        target=of_square(lambda r: (mp.cos(r) - 1) / r**2),
        weight=lambda z, _: z / mp.cos(mp.sqrt(z)),
        interval=lambda _: TRIG_INTERVAL,
        degrees={"f32": 3, "f64": 6},
    ),
]


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def solve(fit: Fit, degree: int, bits: int) -> tuple[list[Real], Real]:
    """The coefficients from the constant up, and their largest weighted error at the nodes."""
    low, high = fit.interval(bits)
    nodes = [low + (high - low) * (1 - mp.cospi(mp.mpf(i + 0.5) / NODES)) / 2 for i in range(NODES)]
    values = [fit.target(x) for x in nodes]
    weights = [fit.weight(x, bits) for x in nodes]
    powers = [[x**k for x in nodes] for k in range(2 * degree + 1)]

    def errors(coefficients: list[Real]) -> list[Real]:
        points = zip(nodes, values, weights, strict=True)
        return [abs(w * (mp.polyval(coefficients[::-1], x) - y)) for x, y, w in points]

    def least_squares(emphasis: list[Real], fixed: list[Real]) -> list[Real]:
        """The best coefficients that begin with `fixed`."""
        moments = [mp.fdot(emphasis, row) for row in powers]
        weighted = [e * y for e, y in zip(emphasis, values, strict=True)]
        free = range(len(fixed), degree + 1)
        normal = mp.matrix([[moments[i + j] for j in free] for i in free])
        right = [mp.fdot(weighted, powers[i]) - mp.fdot(fixed, moments[i : i + len(fixed)]) for i in free]
        return [*fixed, *mp.lu_solve(normal, right)]

    emphasis = [w**2 for w in weights]
    for _ in range(ROUNDS):
        emphasis = [e * r for e, r in zip(emphasis, errors(least_squares(emphasis, [])), strict=True)]
        total = mp.fsum(emphasis)
        emphasis = [e / total for e in emphasis]

    coefficients: list[Real] = []
    for k in range(degree + 1):
        coefficients.append(rounded(least_squares(emphasis, coefficients)[k], bits))
    return coefficients, max(errors(coefficients))


def literal(value: Real) -> str:
    digits, exponent = float(value).hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}"


def definition(name: str, comment: str, lists: dict[str, list[Real]]) -> str:
    fields = ", ".join(f".{dtype} = {{{', '.join(map(literal, values))}}}" for dtype, values in lists.items())
    return f"/// {comment}\ninline const Coefficients {name}{{{fields}}};\n"


def polynomial(fit: Fit) -> str:
    lists, errors = {}, []
    for dtype, degree in fit.degrees.items():
        lists[dtype], error = solve(fit, degree, PRECISION[dtype])
        errors.append(f"2^{float(mp.log(error, 2)):.1f}")
    return definition(fit.name, f"{fit.formula}.\n/// Error of the fit: {' and '.join(errors)}.", lists)


def split(name: str, formula: str, value: Real, count: int, dtypes: list[str]) -> str:
    lists: dict[str, list[Real]] = {dtype: [] for dtype in dtypes}
    for dtype, parts in lists.items():
        for _ in range(count):
            parts.append(rounded(value - mp.fsum(parts), PRECISION[dtype]))
    return definition(name, f"{formula} as a sum of ever smaller parts.", lists)


def digits_of_two_over_pi() -> str:
    """As codegen/llvm/large_angles.cpp takes them."""

    def pieces(bits: int, count: int) -> str:
        with mp.workprec(bits * count + 64):
            digits = int(mp.ldexp(2 / mp.pi, bits * count))
        return ", ".join(hex(digits >> (bits * i) & ((1 << bits) - 1)) for i in reversed(range(count)))

    return (
        "/// The bits of 2 / pi from the point on, as integers of 28 bits and of 48.\n"
        "inline const struct {\nstd::vector<double> for_f32;\nstd::vector<double> for_f64;\n"
        f"}} kTwoOverPi{{.for_f32 = {{{pieces(28, 7)}}}, .for_f64 = {{{pieces(48, 25)}}}}};\n"
    )


def main() -> None:
    sections = [
        "// Written by tools/fit_math.py. Do not edit.\n#pragma once\n\n#include <vector>\n",
        "namespace gradplan::codegen::math {\n",
        "/// One list for each type, exact in that type. A polynomial's list starts with its constant term.\n"
        "struct Coefficients {\nstd::vector<double> f32;\nstd::vector<double> f64;\n};\n",
        "// NOLINTBEGIN(modernize-use-std-numbers): some values are close to a named constant.\n",
        split("kLn2", "log(2)", mp.log(2), 2, ["f32", "f64"]),
        split("kHalfPi", "pi / 2", mp.pi / 2, 3, ["f32", "f64"]),
        digits_of_two_over_pi(),
        split("kTwoThirds", "2 / 3", mp.mpf(2) / 3, 2, ["f64"]),
        *map(polynomial, FITS),
        "// NOLINTEND(modernize-use-std-numbers)\n",
        "}  // namespace gradplan::codegen::math\n",
    ]
    root = Path(__file__).resolve().parents[1]
    subprocess.run(
        [root / "build/llvm/clang-format"], input="\n".join(sections), text=True, cwd=root, check=True
    )


if __name__ == "__main__":
    main()
