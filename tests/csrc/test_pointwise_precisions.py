"""The fused layer and the pointwise network on tensor cores, against float64.

They multiply in TF32 at every reduced precision, and may err twice as much as plain torch does in
TF32, plus a rounding term.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from fredholm.ops.dispatch import backend
from fredholm.ops.pointwise.activation import activation_code
from precisions import HALVES, assert_as_close_as, on_tensor_cores, rounded

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)

ACTIVATIONS = {"identity": lambda z: z, "gelu": F.gelu}
GUARD = 64


def product(a, b, precision):
    return rounded(a, precision) @ rounded(b, precision)


class Layer:
    kernel = "layer"

    def __init__(self, batch, inputs, outputs, rows, nodes, modes, activation="gelu"):
        self.sizes, self.activation = (batch, inputs, outputs, rows), activation
        self.table = torch.randn(modes, nodes) / max(nodes, modes) ** 0.5
        self.arrays = {
            "u": torch.randn(batch, inputs, rows * nodes),
            "weight": torch.randn(outputs, inputs) / inputs**0.5,
            "bias": torch.randn(outputs),
            "term": torch.randn(
                (batch, rows, modes, outputs) if modes else (batch, outputs, rows * nodes)
            ),
        }

    def formula(self, precision, u, weight, bias, term):
        if len(self.table):
            term = product(term.mT, self.table.double(), precision).transpose(1, 2).flatten(2)
        return ACTIVATIONS[self.activation](product(weight, u, precision) + term + bias[:, None])

    def fields(self, device):
        modes, nodes = self.table.shape
        padded = F.pad(self.table, (0, -nodes % 16)).to(device)
        axis = (padded if modes else None, modes, nodes, padded.shape[1], modes, False)
        return (axis, *self.sizes, activation_code(self.activation), 0.0)


class Mlp:
    kernel = "mlp"

    def __init__(self, batch, inputs, hidden, outputs, points, activation="gelu"):
        self.sizes, self.activation = (batch, inputs, hidden, outputs, points), activation
        self.arrays = {
            "u": torch.randn(batch, inputs, points),
            "weight1": torch.randn(hidden, inputs) / inputs**0.5,
            "bias1": torch.randn(hidden),
            "weight2": torch.randn(outputs, hidden) / hidden**0.5,
            "bias2": torch.randn(outputs),
        }

    def formula(self, precision, u, weight1, bias1, weight2, bias2):
        hidden = ACTIVATIONS[self.activation](product(weight1, u, precision) + bias1[:, None])
        return product(weight2, hidden, precision) + bias2[:, None]

    def fields(self, device):
        return (*self.sizes, activation_code(self.activation), 0.0)


def by_torch(op, grad, precision):
    leaves = [t.double().requires_grad_() for t in op.arrays.values()]
    out = op.formula(precision, *leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.double())]


def native(op, grad, precision, device):
    """The result and the gradients. They start as NaN, between bands that must stay so."""
    *arrays, grad = (t.to(device) for t in (*op.arrays.values(), grad))
    memory = [t.new_full([t.numel() + 2 * GUARD], math.nan) for t in (grad, *arrays)]
    out, *grads = (m[GUARD:-GUARD].view_as(t) for m, t in zip(memory, (grad, *arrays), strict=True))
    rest = op.fields(device)
    backend.call(op.kernel, grad, (*arrays, out, *rest), precision=precision)
    backend.call(f"{op.kernel}_backward", grad, (*arrays, grad, *rest), *grads, precision=precision)
    assert all(m[:GUARD].isnan().all() and m[-GUARD:].isnan().all() for m in memory)
    return [t.cpu() for t in (out, *grads)]


def cotangent(op):
    return torch.randn(op.formula("full", *(t.double() for t in op.arrays.values())).shape)


def check(op, device, precision="tf32"):
    grad = cotangent(op)
    with on_tensor_cores(device, "tf32"):
        results = native(op, grad, precision, device)
    exact, plain = by_torch(op, grad, "full"), by_torch(op, grad, "tf32")
    for arguments in zip(["out", *op.arrays], results, exact, plain, strict=True):
        assert_as_close_as(*arguments, "tf32")


@pytest.mark.parametrize("activation", ["gelu", "identity"])  # identity does not recompute z
@pytest.mark.parametrize(
    "shape",  # batch, inputs, outputs, rows, nodes, modes
    [
        (1, 1, 1, 1, 1, 1),
        (2, 3, 5, 70, 1, 9),
        (2, 32, 32, 9, 16, 13),
        (3, 16, 17, 7, 23, 40),
        (1, 12, 28, 5, 44, 17),
        (1, 32, 32, 3, 85, 25),
        (1, 33, 40, 1, 388, 33),
        (1, 5, 6, 2, 131, 150),
        (1, 70, 36, 3, 64, 5),
        (2, 36, 33, 3, 61, 0),
    ],
    ids=str,
)
def test_layer(device, shape, activation):
    check(Layer(*shape, activation), device)


@pytest.mark.parametrize(
    "shape",  # batch, inputs, hidden, outputs, points
    [
        (1, 1, 1, 1, 1),
        (3, 3, 64, 32, 388),
        (1, 32, 64, 1, 259),
        (1, 35, 131, 34, 129),
        (2, 20, 13, 66, 68),
        (1, 67, 33, 3, 36),
    ],
    ids=str,
)
def test_mlp(device, shape):
    check(Mlp(*shape), device)


@pytest.fixture(params=["layer", "mlp"])
def op(request):
    return Layer(2, 35, 20, 5, 37, 6) if request.param == "layer" else Mlp(2, 35, 40, 34, 150)


@pytest.mark.parametrize("half", HALVES)
def test_halves_take_tensor_cores_too(device, op, half):
    check(op, device, half)


def test_results_repeat_in_any_order_on_a_large_card(device, op, monkeypatch):
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")
    check(op, device)
    grad, results = cotangent(op), []
    for order in ("forward", "reversed", "shuffled"):
        monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
        results.append(torch.cat([t.flatten() for t in native(op, grad, "tf32", device)]))
    assert results[0].equal(results[1]) and results[0].equal(results[2])


def test_rounding_has_no_bias(device):
    """Cutting the factors off, as tensor cores do, would lose 7e-4 of each positive term."""
    op = Layer(1, 64, 32, 1, 128, 0, "identity")
    op.arrays = {name: t.abs() for name, t in op.arrays.items()}
    grad = cotangent(op).abs()
    with on_tensor_cores(device, "tf32"):
        results = native(op, grad, "tf32", device)
    for result, exact in zip(results, by_torch(op, grad, "full"), strict=True):
        assert abs(result.double().sum() / exact.sum() - 1) < 5e-5


def test_nan_stays_with_its_point(device, op):
    op.arrays["u"][1, 3, 36] = math.nan
    grad = cotangent(op)
    with on_tensor_cores(device, "tf32"):
        results = native(op, grad, "tf32", device)
    for result, exact in zip(results, by_torch(op, grad, "full"), strict=True):
        assert result.isnan().equal(exact.isnan())


def test_full_precision_and_old_cards_do_not_round(device, op, monkeypatch):
    grad = cotangent(op)
    with on_tensor_cores(device, "full"):
        results = native(op, grad, "full", device)
        torch.testing.assert_close(results[0], by_torch(op, grad, "full")[0].float())
        if device.type == "cpu":
            monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "old")
            torch.testing.assert_close(native(op, grad, "bfloat16", device), results)
