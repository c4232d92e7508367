"""Judges kernels that round their products' factors, by comparison with plain torch."""

import contextlib

import pytest
import torch

import emulator

HALVES = ("bfloat16", "float16")
EPSILONS = {"tf32": 2.0**-10, "bfloat16": 2.0**-7, "float16": 2.0**-10}


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, precision):
        ctx.precision = precision
        if precision in HALVES:
            return t.to(getattr(torch, precision)).to(t.dtype)
        mantissa, exponent = t.frexp()
        return torch.ldexp((mantissa * 2**11).round(), exponent - 11)

    @staticmethod
    def backward(ctx, grad):
        return rounded(grad, ctx.precision), None


def rounded(t, precision):
    """Rounds a tensor and its gradient to a precision, in their own dtype."""
    return t if precision == "full" else _Rounding.apply(t, precision)


def assert_as_close_as(name, result, exact, plain, precision):
    """The result errs at most twice as much as `plain`, plus the rounding of its own numbers."""
    error, allowed = (result - exact).norm(), 2 * (plain - exact).norm()
    allowed += EPSILONS[precision] / 2 * exact.norm()
    assert error <= allowed, f"{name} errs by {error:.3g}, and may by {allowed:.3g}"


@contextlib.contextmanager
def on_tensor_cores(device, precision):
    """Asserts that the emulator multiplied in that format, or for "full" in none.

    A real card cannot tell, and skips the test if it has no tensor cores.
    """
    if device.type == "cuda":
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("no tensor cores")
        yield
        return
    before = emulator.products()
    yield
    used = set(emulator.products() - before)
    if precision == "full":
        assert not used
    else:
        assert {precision} <= used <= {precision, "tf32"}
