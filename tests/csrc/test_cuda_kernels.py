"""The CUDA kernels in the emulator, against float64 formulas, at sizes that reach every path.

Outputs and workspace start as NaN between guard bands. Every call runs with blocks and threads in
three orders, which must agree bit for bit.
"""

import ctypes
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import emulator

SLOPE = 0.2
ACTIVATIONS = {  # in the order of their codes
    "identity": lambda z: z,
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, SLOPE),
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
FAMILIES = ["fourier", "cosine", "sine", "legendre", "wavelet"]
WAVELET_START, WAVELET_SUPPORT, WAVELET_RESOLUTION = -1, 3, 4
GUARD = 64


class Device:
    """Calls the emulated kernels in one precision."""

    def __init__(self, dtype, monkeypatch):
        self.module = emulator.load()
        self.dtype = dtype
        self.monkeypatch = monkeypatch
        self.generator = torch.Generator().manual_seed(0)
        self.misalign = 0  # numbers by which arrays miss a 64-byte boundary
        self.bands = []

    def place(self, values, misalign=None):
        """A copy of `values` with NaN on both sides."""
        start = GUARD + (self.misalign if misalign is None else misalign)
        end = start + values.numel()
        memory = torch.full((end + GUARD,), math.nan, dtype=self.dtype)
        self.bands += [memory[:start], memory[end:]]
        return memory[start:end].view(values.shape).copy_(values)

    def blank(self, shape, misalign=None):
        return self.place(torch.full(shape, math.nan), misalign)

    def random(self, *shape, scale=1.0):
        return self.place(scale * torch.randn(shape, generator=self.generator, dtype=self.dtype))

    def axis(self, nodes, modes, even=None):
        """An Axis's fields and its table. It is mirrored if `even` is given."""
        table = self.random(modes, nodes, scale=max(nodes, modes) ** -0.5)
        if even is not None:
            table = table + torch.where(torch.arange(modes) < even, 1, -1)[:, None] * table.flip(1)
        padded = self.place(F.pad(table, (0, -nodes % 16)), misalign=0)
        symmetry = (modes, False) if even is None else (even, True)
        return (padded, modes, nodes, padded.shape[1], *symmetry), table.double()

    def allocate(self, size):
        return self.blank((size // self.dtype.itemsize,), misalign=0)

    def check(self, run, *expected, ulps=24):
        """Compares the outputs of `run(call, *outputs)` with `expected`."""
        call = ("cuda", self.dtype == torch.float64, 1, 0, 0, 0, self.allocate, None)
        results = []
        for order in ("forward", "reversed", "shuffled"):
            self.monkeypatch.setenv("FREDHOLM_EMULATOR_ORDER", order)
            results.append([self.blank(value.shape) for value in expected])
            run(call, *results[-1])
        for value, first, *others in zip(expected, *results, strict=True):
            bound = ulps * torch.finfo(self.dtype).eps * max(value.abs().max().item(), 1)
            torch.testing.assert_close(first.double(), value.detach(), rtol=0, atol=bound)
            assert all(torch.equal(first, other) for other in others)
        assert torch.cat(self.bands).isnan().all()

    def check_gradients(self, forward, backward, formula, inputs, fields):
        """Checks an op and its backward. `fields(out)` gives the tuple that both take."""
        leaves = [value.double().requires_grad_() for value in inputs]
        out = formula(*leaves)
        grad = self.random(*out.shape)
        grads = torch.autograd.grad(out, leaves, grad.double())
        self.check(lambda call, result: forward(call, fields(result)), out)
        self.check(lambda call, *results: backward(call, fields(grad), *results), *grads)
        return lambda: self.check(
            lambda call, *results: backward(call, fields(grad), None, *results), *grads[1:]
        )


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def device(request, monkeypatch):
    return Device(request.param, monkeypatch)


def check_transform(device, planes, inner, sizes, expand):
    axes, tables = zip(*(device.axis(*size) for size in sizes), strict=True)
    x = device.random(planes, *(table.shape[0 if expand else 1] for table in tables), inner)
    expected = x.double()
    for dim, table in enumerate(tables, 1):
        expected = (expected.movedim(dim, -1) @ (table if expand else table.T)).movedim(-1, dim)
    device.check(
        lambda call, out: device.module.transform(call, x, out, planes, inner, expand, False, axes),
        expected,
    )


@pytest.mark.parametrize("expand", [False, True], ids=["project", "expand"])
@pytest.mark.parametrize(
    ("planes", "inner", "sizes"),  # an axis is (nodes, modes) or (nodes, modes, even)
    [
        (1, 1, [(1, 1, 1)]),
        (3, 1, [(2, 7, 0)]),
        (130, 1, [(33, 5, 5)]),
        (70, 1, [(1301, 33, 17)]),
        (2, 3, [(700, 9)]),
        (2, 67, [(65, 141, 70)]),
        (1, 129, [(32, 70)]),
        (2, 2, [(40, 66, 1)]),
        (3, 1, [(85, 25, 13), (85, 25, 13)]),
        (2, 8, [(64, 32, 16), (17, 31, 15)]),
        (2, 1, [(9, 4, 2), (1, 3), (66, 5, 3), (6, 7, 4)]),
    ],
    ids=str,
)
def test_transform(device, planes, inner, sizes, expand):
    check_transform(device, planes, inner, sizes, expand)


def test_long_sums_keep_their_accuracy(device):
    nodes = 1 << 17
    axis = (device.place(torch.ones(1, nodes)), 1, nodes, nodes, 1, False)
    x = device.place(torch.full((nodes,), 0.1))
    device.check(
        lambda call, out: device.module.transform(call, x, out, 1, 1, False, False, [axis]),
        x.double().sum(0, keepdim=True),
    )


@pytest.mark.parametrize("in_last", [False, True])
@pytest.mark.parametrize("out_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 23, 50, 70), (2, 32, 90, 32)], ids=str)
def test_remap(device, shape, in_last, out_last):
    batch, channels, in_size, out_size = shape
    matrix = device.random(out_size, in_size)
    matrix = matrix * (matrix.abs() >= min(2, matrix.abs().max()))  # some rows are empty
    rows, columns = matrix.nonzero().T
    starts = torch.searchsorted(rows.contiguous(), torch.arange(out_size + 1))
    sparse = starts.int(), columns.int(), matrix[rows, columns]
    x = device.random(batch, channels, in_size)
    expected = x.double() @ matrix.double().T
    source = device.place(x.mT) if in_last else x
    device.check(
        lambda call, out: device.module.remap(
            call, source, out, *sparse, *shape, in_last, out_last
        ),
        expected.mT if out_last else expected,
    )


@pytest.mark.parametrize(
    "conjugates", [None, (False, False), (True, False), (False, True), (True, True)], ids=str
)
@pytest.mark.parametrize(
    ("rows", "columns", "depth", "modes"),
    [(1, 1, 1, 1), (17, 35, 19, 17), (16, 16, 32, 16), (3, 2, 1100, 5)],
)
def test_mix(device, rows, columns, depth, modes, conjugates):
    is_complex = conjugates is not None
    parts = 2 if is_complex else 1
    a = device.random(depth, rows, modes, parts).transpose(0, 1)
    b = device.random(depth, columns, modes + 1, parts)[:, :, 1:]
    fields, factors = [], []
    for factor, conjugate in zip((a, b), conjugates or (False, False), strict=True):
        fields.append((factor, factor.stride(0), factor.stride(1), conjugate))
        imaginary = factor[..., 1].double() * (-1j if conjugate else 1j) if is_complex else 0j
        factors.append(factor[..., 0].double() + imaginary)
    expected = torch.view_as_real(torch.einsum("prk,rqk->pqk", *factors))[..., :parts]
    device.check(
        lambda call, out: device.module.mix(
            call, *fields, out, rows, columns, depth, modes, is_complex
        ),
        expected,
    )


def check_layer(device, batch, inputs, outputs, rows, nodes, modes, activation="gelu"):
    axis, table = device.axis(nodes, modes) if modes else ((None, 0, nodes, 0, 0, False), None)
    arrays = (
        device.random(batch, inputs, rows, nodes),
        device.random(outputs, inputs, scale=inputs**-0.5),
        device.random(outputs),
        device.random(*((batch, rows, modes, outputs) if modes else (batch, outputs, rows, nodes))),
    )

    def formula(u, weight, bias, term):
        if modes:
            term = torch.einsum("brko,kn->born", term, table)
        z = torch.einsum("oi,birn->born", weight, u) + term + bias[:, None, None]
        return ACTIVATIONS[activation](z)

    rest = (axis, batch, inputs, outputs, rows, list(ACTIVATIONS).index(activation), SLOPE)
    ops = device.module.layer, device.module.layer_backward
    return device.check_gradients(*ops, formula, arrays, lambda out: (*arrays, out, *rest))


def check_mlp(device, batch, inputs, hidden, outputs, points, activation="gelu"):
    arrays = (
        device.random(batch, inputs, points),
        device.random(hidden, inputs, scale=inputs**-0.5),
        device.random(hidden),
        device.random(outputs, hidden, scale=hidden**-0.5),
        device.random(outputs),
    )

    def formula(u, weight1, bias1, weight2, bias2):
        return weight2 @ ACTIVATIONS[activation](weight1 @ u + bias1[:, None]) + bias2[:, None]

    rest = (batch, inputs, hidden, outputs, points, list(ACTIVATIONS).index(activation), SLOPE)
    ops = device.module.mlp, device.module.mlp_backward
    return device.check_gradients(*ops, formula, arrays, lambda out: (*arrays, out, *rest))


@pytest.mark.parametrize("activation", ["gelu", "identity"])  # identity does not recompute z
@pytest.mark.parametrize(
    "shape",  # batch, inputs, outputs, rows, nodes, modes
    [
        (1, 1, 1, 1, 1, 1),
        (2, 3, 5, 70, 1, 9),
        (2, 32, 32, 19, 16, 13),
        (3, 16, 17, 7, 23, 40),
        (2, 32, 32, 5, 85, 25),
        (2, 8, 32, 4, 128, 25),
        (1, 33, 40, 1, 1412, 33),
        (2, 5, 6, 4, 131, 150),
        (1, 70, 36, 3, 64, 5),
        (2, 36, 33, 9, 61, 0),
        (3, 4, 64, 2, 200, 0),
    ],
    ids=str,
)
def test_layer(device, shape, activation):
    check_layer(device, *shape, activation)


@pytest.mark.parametrize(
    "shape",  # batch, inputs, hidden, outputs, points
    [
        (1, 1, 1, 1, 1),
        (3, 3, 64, 32, 388),
        (2, 32, 64, 1, 515),
        (1, 35, 131, 34, 129),
        (2, 40, 97, 66, 68),
        (2, 32, 40, 32, 513),
        (2, 67, 33, 3, 513),
        (2, 2, 33, 67, 512),
    ],
    ids=str,
)
def test_mlp(device, shape):
    check_mlp(device, *shape)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    check_layer(device, 1, 3, 5, 2, 37, 4, activation)
    check_mlp(device, 1, 3, 6, 2, 37, activation)


def test_input_gradient_is_optional(device):
    check_layer(device, 2, 34, 33, 3, 50, 6)()
    check_mlp(device, 2, 34, 33, 3, 150)()


def test_channel_limit(device):
    limit = device.module.cuda_channel_limit(device.dtype == torch.float64)
    assert limit >= 128
    check_layer(device, 1, limit, limit, 2, 36, 5)
    check_mlp(device, 1, limit, limit, limit, 72)


@pytest.mark.parametrize("misalign", [1, 2])
def test_arrays_need_no_alignment(device, misalign):
    device.misalign = misalign
    check_layer(device, 1, 8, 36, 4, 32, 8)
    check_mlp(device, 1, 8, 68, 4, 128)
    check_transform(device, 2, 4, [(32, 8, 4)], expand=False)
    check_scattered(device, "cosine", (4, 8), (0, 0), (1, 4, 128), expand=True)


def test_padding_makes_no_nan_of_a_saturated_infinity(device):
    arrays = [device.random(*shape) for shape in [(1, 1, 3), (5, 1), (5,), (2, 5), (2,)]]
    arrays[0][0, 0, 1] = math.inf
    u, weight1, bias1, weight2, bias2 = (array.double() for array in arrays)
    rest = (1, 1, 5, 2, 3, list(ACTIVATIONS).index("tanh"), 0.0)
    device.check(
        lambda call, out: device.module.mlp(call, (*arrays, out, *rest)),
        weight2 @ torch.tanh(weight1 * u + bias1[:, None]) + bias2[:, None],
    )


def wavelet_values(modes, order, x, cells):
    columns = [torch.full_like(x, order == 0)]
    for k in range(1, modes):
        shifts = 1 << (k.bit_length() - 1)
        t = shifts * (x[..., None] + torch.arange(-4, 5)) - (k - shifts) - WAVELET_START
        cell = (t * WAVELET_RESOLUTION).floor()
        value, slope = cells[cell.long().clamp(0, len(cells) - 1)].unbind(-1)
        pieces = slope * shifts if order else value + (t - cell / WAVELET_RESOLUTION) * slope
        columns.append(shifts**0.5 * (pieces * (t >= 0) * (t < WAVELET_SUPPORT)).sum(-1))
    return torch.stack(columns, -1)


def axis_values(family, modes, order, x, cells):
    """(*x.shape, modes): derivative `order` of a family's functions."""
    k = torch.arange(modes, dtype=torch.float64)
    if family == "wavelet":
        return wavelet_values(modes, order, x, cells)
    if family == "legendre":
        series = np.polynomial.legendre.legder(np.eye(modes), order, scl=2)
        values = torch.from_numpy(np.polynomial.legendre.legval(2 * x.numpy() - 1, series))
        return values.movedim(0, -1) * (2 * k + 1).sqrt()
    half_cycles, is_sine = {
        "fourier": (k + k % 2, (k > 0) & (k % 2 == 0)),
        "cosine": (k, k < 0),
        "sine": (k + 1, k >= 0),
    }[family]
    phase = (half_cycles * x[..., None]) % 2 + (order - is_sine.double()) / 2
    return (
        (1 + half_cycles.sign()).sqrt() * (math.pi * half_cycles) ** order * (math.pi * phase).cos()
    )


def check_scattered(device, family, modes, orders, sizes, expand):
    meshes, rows, count = sizes
    # float32 values, so that the formula's phases are exact in float64.
    points = device.place(torch.rand(meshes, count, len(modes), generator=device.generator))
    cells = device.random(WAVELET_SUPPORT * WAVELET_RESOLUTION, 2)
    phi = torch.ones(meshes, count, 1, dtype=torch.float64)
    for x, size, order in zip(points.double().unbind(-1), modes, orders, strict=True):
        values = axis_values(family, size, order, x, cells.double())
        phi = (phi[..., None] * values[..., None, :]).flatten(2)
    matrix = phi.mT if expand else phi
    source = device.random(meshes, rows, matrix.shape[1])
    wavelet = (cells, WAVELET_START, WAVELET_SUPPORT, WAVELET_RESOLUTION)
    axes = [(FAMILIES.index(family), wavelet, *own) for own in zip(modes, orders, strict=True)]
    rest = (points, *sizes, expand, axes)
    device.check(
        lambda call, out: device.module.scattered(call, source, out, *rest),
        source.double() @ matrix,
        # Two recurrences in double, the kernel's and numpy's, agree less closely.
        ulps=500 if family == "legendre" and device.dtype == torch.float64 else 24,
    )


@pytest.mark.parametrize("expand", [False, True], ids=["project", "expand"])
@pytest.mark.parametrize(
    ("family", "modes", "orders", "sizes"),  # sizes are meshes, rows and points
    [
        *((family, (1,), (0,), (1, 1, 1)) for family in FAMILIES),
        *((family, (37,), (1,), (2, 3, 131)) for family in FAMILIES),
        *((family, (5, 9), (0, 0), (1, 33, 900)) for family in FAMILIES),
        ("fourier", (1101,), (0,), (1, 2, 40)),  # a plain float32 phase would err by 1e-4
        ("fourier", (25, 25), (2, 3), (3, 32, 128)),
        ("cosine", (100, 3), (0, 1), (1, 2, 70)),  # one axis is too long for the cache
        ("legendre", (3, 90), (1, 2), (1, 2, 70)),
        ("sine", (3, 4, 5, 1), (0, 1, 0, 2), (7, 5, 260)),
    ],
    ids=str,
)
def test_scattered(device, family, modes, orders, sizes, expand):
    check_scattered(device, family, modes, orders, sizes, expand)


def test_refusal():
    assert emulator.load().cuda_refusal(0) == ""
    assert "invalid device" in emulator.load().cuda_refusal(1)


def test_the_card_is_chosen_at_each_launch(monkeypatch):
    device = Device(torch.float32, monkeypatch)
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "large")
    before = emulator.launches()
    check_layer(device, 2, 5, 6, 4, 131, 9)
    assert emulator.launches() > before
    monkeypatch.setenv("FREDHOLM_EMULATOR_CARD", "medium")
    with pytest.raises(RuntimeError, match="small, large or old"):
        check_layer(device, 2, 5, 6, 4, 131, 9)


FAULTS = {  # in the order of Fault in emulator/faults.cu
    "none": "right",
    "missing_barrier": "NaN",
    "missing_wait": "NaN",
    "unwritten_shared": "NaN",
    "divergent_barrier": "divergent barrier",
    "early_exit": "thread 32 has ended",
    "divergent_shuffle": "thread 5 is at a shuffle",
    "shared_overrun": "outside shared memory",
    "misaligned_copy": "misaligned",
    "too_much_shared": "too much shared memory",
    "too_many_threads": "invalid block size",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_emulator_notices_faults(fault):
    reverse = ctypes.CDLL(emulator.load().__file__).reverse_with_fault
    reverse.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    reverse.restype = ctypes.c_char_p

    def outcome(name):
        x, out = torch.arange(64.0), torch.zeros(64)
        error = reverse(list(FAULTS).index(name), x.data_ptr(), out.data_ptr()).decode()
        return error or ("right" if out.equal(x.flip(0)) else "NaN" if out.isnan().any() else "")

    assert FAULTS[fault] in outcome(fault)
    assert outcome("none") == "right"
