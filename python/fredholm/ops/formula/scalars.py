"""torch's functions of single numbers, real and complex, in terms of a graph's operations.

Each has torch's name and arguments, and takes torch's side at a kink.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from .graph import ONE, ZERO, Node, apply, constant, select

Function = Callable[..., Any]


def _operation(name: str) -> Function:
    return functools.partial(apply, name)


absolute, sqrt, root, exp, expm1 = map(_operation, ("abs", "sqrt", "root", "exp", "expm1"))
log, log1p, sin, cos, atan2 = map(_operation, ("log", "log1p", "sin", "cos", "atan2"))
tanh, sigmoid, erfc, floor = map(_operation, ("tanh", "sigmoid", "erfc", "floor"))
less, at_most, equal, unequal = map(_operation, ("lt", "le", "eq", "ne"))
larger, power, quotient, detach = map(_operation, ("max", "pow", "quotient", "detach"))
fmod = _operation("fmod")


class Complex:
    __slots__ = ("imag", "real")

    def __init__(self, real: Node, imag: Node) -> None:
        self.real, self.imag = real, imag

    def __add__(self, other: Any) -> "Complex":
        other = as_complex(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Any) -> "Complex":
        a, b = self, as_complex(other)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def __truediv__(self, other: Any) -> "Complex":
        other = as_complex(other)
        if other.imag is ZERO:
            return self * (1 / other.real)
        size = detach(larger(absolute(other.real), absolute(other.imag)))  # its square may not fit
        a, b = (
            select(equal(absolute(t), math.inf), _sign(t), t / size)
            for t in (other.real, other.imag)
        )
        return self * Complex(a, -b) * (1 / ((a * a + b * b) * size))

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __sub__(self, other: Any) -> "Complex":
        return self + -other

    def __rsub__(self, other: Any) -> "Complex":
        return -self + other

    def __rtruediv__(self, other: Any) -> "Complex":
        return as_complex(other) / self

    __radd__, __rmul__ = __add__, __mul__


def as_complex(value: Complex | Node | float) -> Complex:
    if isinstance(value, Complex):
        return value
    return Complex(value if isinstance(value, Node) else constant(value), ZERO)


def _signed(size: Node, like: Node) -> Node:
    return select(less(like, 0), -size, size)


def _sign(a: Node) -> Node:
    return less(0, a) - less(a, 0)


def _trunc(a: Node) -> Node:
    return _signed(floor(absolute(a)), a)


def _hypot(a: Node, b: Node) -> Node:
    size = detach(larger(absolute(a), absolute(b)))
    size = select(less(0, size) * less(size, math.inf), size, 1)
    return root((a / size) * (a / size) + (b / size) * (b / size)) * size


def _sinh(a: Node) -> Node:
    """From halves, since exp(a) overflows before the result does."""
    up, down = expm1(a * 0.5), expm1(a * -0.5)
    return up * (up * 0.5 + 1) - down * (down * 0.5 + 1)


def _cosh(a: Node) -> Node:
    up, down = exp(a * 0.5), exp(a * -0.5)
    return up * (up * 0.5) + down * (down * 0.5)


def _asinh(a: Node) -> Node:
    size = _signed(a, a)  # unlike abs, it has a slope at 0
    near = log1p(size + size * size / (sqrt(size * size + 1) + 1))
    return _signed(select(less(size, 1e9), near, log(size) + math.log(2)), a)


def _sinc(a: Node, unit: float = math.pi) -> Node:
    """Near 0 the quotient's derivatives cancel, so the series takes over."""
    z = a * unit
    series = ONE
    for k in range(7, 0, -1):
        series = 1 - z * z * series * (1 / (2 * k * (2 * k + 1)))
    return select(less(absolute(z), 0.5), series, sin(z) / z)


def _softplus(a: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return select(less(threshold, a * beta), a, log1p(exp(a * beta)) / beta)


def _log_sigmoid(a: Node) -> Node:
    return select(less(a, 0), a - log1p(exp(a)), -log1p(exp(-a)))


def _logaddexp(a: Node, b: Node) -> Node:
    gap = select(equal(a, b) * equal(absolute(a), math.inf), 0, a - b)
    return select(less(a, b), b + log1p(exp(gap)), a + log1p(exp(-gap)))


def _clamp(a: Node, min: Node | None = None, max: Node | None = None) -> Node:
    def or_nan(condition: Node, bound: Node) -> Node:
        return condition if bound.op == "number" else select(unequal(bound, bound), 1, condition)

    a = a if min is None else select(or_nan(less(a, min), min), min, a)
    return a if max is None else select(or_nan(less(max, a), max), max, a)


def _lerp(a: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, so that both are met exactly."""
    gap = end - a
    return select(less(absolute(weight), 0.5), a + gap * weight, end - gap * (1 - weight))


def _xlogy(a: Node, other: Node) -> Node:
    is_singular = larger(at_most(other, 0), equal(other, math.inf))
    return select(equal(a, 0) * is_singular, 0, a * log(other))


def _hardtanh(a: Node, min_val: Any = -1, max_val: Any = 1) -> Node:
    return select(at_most(a, min_val), min_val, select(at_most(max_val, a), max_val, a))


def _elu(a: Node, alpha: Any = 1) -> Node:
    return select(less(0, a), a, expm1(a) * alpha)


def _gelu(a: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return a * sigmoid(a * math.sqrt(8 / math.pi) * (a * a * 0.044715 + 1))
    return a * {"none": _ndtr}[approximate](a)


def _ndtr(a: Node) -> Node:
    return erfc(a * -math.sqrt(0.5)) * 0.5


def _div(a: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / other
    if rounding_mode == "trunc":
        return _trunc(quotient(a, other))
    return {"floor": _floor_divide}[rounding_mode](a, other)


def _wraps(rest: Node, other: Node) -> Node:
    return select(less(other, 0), less(0, rest), less(rest, 0))


def _remainder(a: Node, other: Node) -> Node:
    rest = fmod(a, other)
    return select(_wraps(rest, other), rest + other, rest)


def _floor_divide(a: Node, other: Node) -> Node:
    """From the exact remainder, since a rounded quotient may be whole where the true one is not."""
    rest = fmod(a, other)
    whole = apply("round", quotient(a - rest, other)) - _wraps(rest, other)
    return select(equal(other, 0), floor(quotient(a, other)), whole)


def _pow(a: Node, exponent: Node) -> Node:
    return power(a, exponent)


def _where(condition: Node, input: Any, other: Any) -> Any:
    if not isinstance(input, Complex):
        return select(condition, input, other)
    condition = as_complex(condition).real
    return Complex(
        select(condition, input.real, other.real), select(condition, input.imag, other.imag)
    )


def _polar(abs: Node, angle: Node) -> Complex:
    return Complex(abs * cos(angle), abs * sin(angle))


# These hold for complex numbers too, and keep whole numbers whole.
ARITHMETIC: dict[str, Function] = {
    "add": lambda a, other, *, alpha=1: a + other * alpha,
    "sub subtract": lambda a, other, *, alpha=1: a - other * alpha,
    "rsub __rsub__": lambda a, other: other - a,
    "mul multiply": lambda a, other: a * other,
    "neg negative": lambda a: -a,
    "positive clone": lambda a: a,
    "square": lambda a: a * a,
    "addcmul": lambda a, tensor1, tensor2, *, value=1: a + tensor1 * tensor2 * value,
    "where": _where,
    "masked_fill": lambda a, mask, value: _where(mask, value, a),
    "zeros_like": lambda a: ZERO,
    "ones_like": lambda a: ONE,
    "full_like": lambda a, fill_value: fill_value,
}
# These keep whole numbers whole.
PIECEWISE: dict[str, Function] = {
    "abs absolute": absolute,
    "sign sgn": _sign,
    "floor": floor,
    "ceil": lambda a: -floor(-a),
    "round": _operation("round"),
    "trunc fix": _trunc,
    "maximum": larger,
    "minimum": _operation("min"),
    "clamp clip": _clamp,
    "clamp_min": lambda a, min: _clamp(a, min=min),
    "clamp_max": lambda a, max: _clamp(a, max=max),
    "remainder": _remainder,
    "fmod": fmod,
    "floor_divide __floordiv__": _floor_divide,
    "relu": lambda a: select(at_most(a, 0), 0, a),
    "detach": detach,
    "conj conj_physical real": lambda a: a,
}
ELEMENTARY: dict[str, Function] = {
    "div divide true_divide": _div,
    "__rdiv__": lambda a, other: other / a,
    "reciprocal": lambda a: 1 / a,
    "lerp": _lerp,
    "pow __pow__": _pow,
    "__rpow__": lambda a, other: power(other, a),
    "frac": lambda a: a - _trunc(a),
    "sqrt": sqrt,
    "rsqrt": lambda a: 1 / sqrt(a),
    "hypot": _hypot,
    "exp": exp,
    "exp2": lambda a: exp(a * math.log(2)),
    "expm1": expm1,
    "log": log,
    "log2": lambda a: log(a) * (1 / math.log(2)),
    "log10": lambda a: log(a) * (1 / math.log(10)),
    "log1p": log1p,
    "xlogy": _xlogy,
    "logaddexp": _logaddexp,
    "sin": sin,
    "cos": cos,
    "tan": lambda a: sin(a) / cos(a),
    "sinc": lambda a: _sinc(a),
    "asin arcsin": lambda a: atan2(a, sqrt((1 - a) * (1 + a))),
    "acos arccos": lambda a: atan2(sqrt((1 - a) * (1 + a)), a),
    "atan arctan": lambda a: atan2(a, 1),
    "atan2 arctan2": atan2,
    "deg2rad": lambda a: a * (math.pi / 180),
    "rad2deg": lambda a: a * (180 / math.pi),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": tanh,
    "asinh arcsinh": _asinh,
    "acosh arccosh": lambda a: log1p(a - 1 + sqrt(a - 1) * sqrt(a + 1)),
    "atanh arctanh": lambda a: (log1p(a) - log1p(-a)) * 0.5,
    "erf": _operation("erf"),
    "erfc": erfc,
    "ndtr": _ndtr,
    "bessel_j0": lambda a: apply("bessel_j", a, 0),
    "bessel_j1": lambda a: apply("bessel_j", a, 1) * a,
    "bessel_y0": lambda a: apply("bessel_y", a, 0),
    "bessel_y1": lambda a: apply("bessel_y", a, 1),
    "modified_bessel_k0": lambda a: apply("bessel_k", a, 0),
    "modified_bessel_k1": lambda a: apply("bessel_k", a, 1),
    "spherical_bessel_j0": lambda a: _sinc(a, 1),
    "heaviside": lambda a, values: select(equal(a, 0), values, less(0, a)),
    "sigmoid expit": sigmoid,
    "logsigmoid": _log_sigmoid,
    "softplus": _softplus,
    "softsign": lambda a: a / (absolute(a) + 1),
    "tanhshrink": lambda a: a - tanh(a),
    "silu": lambda a: a * sigmoid(a),
    "mish": lambda a: a * tanh(_softplus(a, threshold=40)),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda a, alpha=1: select(less(0, a), a, expm1(a / alpha) * alpha),
    "selu": lambda a: _elu(a, 1.6732632423543772) * 1.0507009873554805,
    "leaky_relu": lambda a, negative_slope=0.01: select(less(0, a), a, a * negative_slope),
    "hardtanh": _hardtanh,
    "relu6": lambda a: _hardtanh(a, 0, 6),
    "hardsigmoid": lambda a: _hardtanh(a + 3, 0, 6) / 6,
    "hardswish": lambda a: a * _hardtanh(a + 3, 0, 6) / 6,
    "polar": _polar,
    "complex": Complex,
}
TESTS: dict[str, Function] = {
    "lt less": less,
    "le less_equal": at_most,
    "gt greater": lambda a, other: less(other, a),
    "ge greater_equal": lambda a, other: at_most(other, a),
    "eq __eq__": equal,
    "ne not_equal": unequal,
    "isnan": lambda a: unequal(a, a),
    "isinf": lambda a: equal(absolute(a), math.inf),
    "isfinite": lambda a: less(absolute(a), math.inf),
    "logical_not": lambda a: equal(a, 0),
    "logical_and": lambda a, other: unequal(a, 0) * unequal(other, 0),
    "logical_or": lambda a, other: larger(unequal(a, 0), unequal(other, 0)),
    "logical_xor": lambda a, other: unequal(unequal(a, 0), unequal(other, 0)),
}
# For truth values only.
BITWISE: dict[str, Function] = {
    "bitwise_not __invert__": lambda a: equal(a, 0),
    "bitwise_and __and__ __rand__": lambda a, other: a * other,
    "bitwise_or __or__ __ror__": larger,
    "bitwise_xor __xor__ __rxor__": unequal,
}


def modulus(z: Complex | Node) -> Node:
    return _hypot(z.real, z.imag) if isinstance(z, Complex) else absolute(z)


def _complex_log(z: Complex) -> Complex:
    return Complex(log(modulus(z)), atan2(z.imag, z.real))


def _complex_sqrt(z: Complex) -> Complex:
    large = sqrt((modulus(z) + _signed(z.real, z.real)) * 0.5)
    small = select(equal(large, 0), 0, z.imag / (large * 2))
    is_left = less(z.real, 0)
    return Complex(
        select(is_left, _signed(small, z.imag), large),
        select(is_left, _signed(large, z.imag), small),
    )


def _complex_pow(z: Complex, exponent: Complex) -> Complex:
    count = exponent.real.value
    if exponent.imag is not ZERO or exponent.real.op != "constant" or count % 1 != 0:
        turn = _complex_log(z) * exponent
        return _where(equal(modulus(z), 0), as_complex(0), _polar(exp(turn.real), turn.imag))
    product = math.prod([z] * int(abs(count)), start=as_complex(1))
    return product if count >= 0 else 1 / product


# For complex arguments. Those that give a `Node` have a real result.
COMPLEX: dict[str, Function] = {
    **{name: ELEMENTARY[name] for name in ("div divide true_divide", "__rdiv__", "reciprocal")},
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj conj_physical": lambda z: Complex(z.real, -z.imag),
    "detach": lambda z: Complex(detach(z.real), detach(z.imag)),
    "abs absolute": modulus,
    "angle": lambda z: atan2(z.imag, z.real),
    "exp": lambda z: _polar(exp(z.real), z.imag),
    "log": _complex_log,
    "sqrt": _complex_sqrt,
    "pow __pow__": _complex_pow,
    "__rpow__": lambda z, other: _complex_pow(other, z),
    "sin": lambda z: Complex(sin(z.real) * _cosh(z.imag), cos(z.real) * _sinh(z.imag)),
    "cos": lambda z: Complex(cos(z.real) * _cosh(z.imag), -(sin(z.real) * _sinh(z.imag))),
}
