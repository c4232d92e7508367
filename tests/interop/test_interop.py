import copy
import itertools
import math
import pickle
import warnings

import pytest
import torch
from neuralop.layers.spectral_convolution import SpectralConv as Theirs
from neuralop.models import FNO

import fredholm as fh
from fredholm.interop import SpectralConv, accelerate, accelerated_conv
from oracles import assert_close

quiet = pytest.mark.filterwarnings("ignore:.*installed neuraloperator")


def assert_same(ours, theirs, x, **options):
    x = x.clone().requires_grad_()
    outputs = [model(x, **options) for model in (ours, theirs)]
    assert_close(*outputs)
    cotangent = torch.randn_like(outputs[1])
    names = sorted(name for name, _ in theirs.named_parameters())
    gradients = [
        torch.autograd.grad(y, [x, *map(model.get_parameter, names)], cotangent)
        for y, model in zip(outputs, (ours, theirs), strict=True)
    ]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, 1e-4)


def formula(layer, x, size):
    """Mode by mode, from the definition."""
    weight, shapes = layer.weight.tensor.to(torch.cdouble), (x.shape[2:], size)
    source, target = (fh.Grid(shape, rule="left").points for shape in shapes)
    out = layer.bias.double().flatten()[:, None]
    for index in itertools.product(*map(range, weight.shape[2:])):
        k = [j - m // 2 for j, m in zip(index[:-1], weight.shape[2:-1], strict=True)] + [index[-1]]
        if all(
            2 * k[-1] <= s[-1] and all(-n <= 2 * f < n for f, n in zip(k[:-1], s[:-1], strict=True))
            for s in shapes
        ):
            mu = 1 if 2 * k[-1] in (0, shapes[0][-1], shapes[1][-1]) else 2
            k = torch.tensor(k).double()
            c = (x.flatten(2) * torch.exp(-2j * math.pi * (source @ k))).mean(2) @ weight[
                (..., *index)
            ]
            out = out + mu * (c[..., None] * torch.exp(2j * math.pi * (target @ k))).real
    return out.unflatten(2, size)


@pytest.mark.parametrize("path", ["native", "fft"])
@pytest.mark.parametrize(
    ("modes", "grid", "size"),
    [
        ((6,), (15,), (15,)),
        ((8,), (8,), (12,)),
        ((4, 4), (9, 8), (9, 8)),
        ((8, 8), (8, 8), (8, 8)),
        ((5, 6), (8, 8), (16, 13)),
        ((8, 12), (9, 16), (5, 6)),
        ((6, 3, 4), (5, 7, 4), (5, 4, 9)),
    ],
)
def test_spectral_conv_computes_the_formula_on_every_grid(device, path, modes, grid, size):
    layer, x = SpectralConv(2, 3, modes), torch.randn(2, 2, *grid, dtype=torch.float64)
    expected = formula(layer, x, size)
    with fh.force_path(path):
        assert_close(layer.to(device)(x.to(device), output_shape=size), expected)


@pytest.mark.parametrize("path", ["native", "fft"])
def test_imaginary_part_at_frequency_zero_is_ignored(device, path):
    layer = SpectralConv(1, 1, 8, bias=False)
    layer.load_state_dict({"weight.tensor": torch.full((1, 1, 5), 1 + 100j)})
    with fh.force_path(path):
        assert_close(
            layer.to(device)(torch.ones(1, 1, 8192, device=device)), torch.ones(1, 1, 8192), 1e-4
        )


@pytest.mark.parametrize(
    ("modes", "grid"),
    [((8,), (33,)), ((6, 6), (12, 9)), ((16, 16), (8, 8)), ((4, 5, 4), (6, 8, 7))],
)
def test_checkpoints_load_in_both_directions(modes, grid):
    models = [
        FNO(modes, 2, 1, 6, n_layers=2, **options)
        for options in ({"conv_module": SpectralConv}, {})
    ]
    for target, source in (models, models[::-1]):
        with torch.no_grad():
            for parameter in source.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))
        target.load_state_dict(source.state_dict())
        assert_same(*models, torch.randn(2, 2, *grid))


@pytest.mark.parametrize("grid", [(16,), (8, 12)])
def test_resolution_scaling_of_the_skip_branch(grid):
    ours, theirs = (
        kind(2, 2, [4] * len(grid), resolution_scaling_factor=1.5)
        for kind in (SpectralConv, Theirs)
    )
    x = torch.randn(1, 2, *grid)
    assert_close(ours.transform(x), theirs.transform(x))
    assert ours(x).shape == theirs(x).shape


def test_fewer_modes_can_be_assigned():
    ours, theirs = SpectralConv(2, 2, (8, 8)), Theirs(2, 2, (8, 8))
    ours.load_state_dict(theirs.state_dict())
    ours.n_modes = theirs.n_modes = (4, 6)
    assert ours.n_modes == theirs.n_modes
    assert_same(ours, theirs, torch.randn(2, 2, 10, 10))


@quiet
@pytest.mark.parametrize("modes", [(6, 6), (5, 7), (12, 12)])
@pytest.mark.parametrize("grid", [(8, 8), (9, 8), (7, 11), (3, 2), (1, 5)])
def test_accelerate_keeps_outputs_and_gradients_on_every_grid(modes, grid):
    theirs = Theirs(2, 3, modes)
    ours = accelerate(copy.deepcopy(theirs))
    with fh.record_paths() as taken:
        assert_same(ours, theirs, torch.randn(2, 2, *grid))
        ours.n_modes = theirs.n_modes = (3, 4)
        assert_same(ours, theirs, torch.randn(2, 2, *grid))
    assert len(taken) == 14


@quiet
@pytest.mark.parametrize("fft_norm", ["forward", "ortho"])
@pytest.mark.parametrize(
    ("grid", "size"),
    [
        ((16,), (24,)),
        ((16,), (6,)),
        ((8,), (12,)),
        ((16,), (16,)),
        ((8, 8), (12, 10)),
        ((16, 16), (8, 8)),
        ((16, 15), (14, 4)),
        ((9, 8), (20, 17)),
        ((12, 8), (12, 11)),
        ((3, 20), (2, 6)),
        ((10, 9, 8), (5, 18, 4)),
        ((5, 6, 7), (5, 6, 7)),
    ],
)
def test_accelerate_keeps_outputs_when_resizing(fft_norm, grid, size):
    theirs = Theirs(2, 2, [8] * len(grid), fft_norm=fft_norm)
    ours, x = accelerate(copy.deepcopy(theirs)), torch.randn(1, 2, *grid)
    for path in ("native", "matmul", "fft"):
        with fh.force_path(path), fh.record_paths() as taken:
            assert_same(ours, theirs, x, output_shape=size)
        assert ("expand", path) in taken


@quiet
@pytest.mark.parametrize("implementation", ["factorized", "reconstructed"])
@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("factorization", [None, "tucker", "cp", "tt"])
def test_factorised_and_separable_layers_are_fused(factorization, separable, implementation):
    theirs = Theirs(
        3,
        3,
        (6, 6),
        separable=separable,
        factorization=factorization,
        implementation=implementation,
    )
    ours = accelerate(copy.deepcopy(theirs))
    for modes, grid, size in (((6, 6), (9, 12), None), ((4, 3), (10, 8), (14, 5))):
        ours.n_modes = theirs.n_modes = modes
        with fh.record_paths() as taken:
            assert_same(ours, theirs, torch.randn(2, 3, *grid), output_shape=size)
        assert ("expand", "native") in taken


def test_accelerate_keeps_parameters_keys_and_the_random_state():
    model = FNO((6, 6), 1, 1, 4)
    original, parameters, state = (
        copy.deepcopy(model),
        list(model.parameters()),
        torch.get_rng_state(),
    )
    assert accelerate(accelerate(model)) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    with fh.record_paths() as taken:
        assert_same(model, original, torch.randn(2, 1, 12, 12))
    assert {path for _, path in taken} == {"native"}
    layer, x = model.fno_blocks.convs[0], torch.randn(1, 4, 8, 8)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_accelerate_warns_once_about_a_reproduced_fault(monkeypatch):
    monkeypatch.setattr(accelerated_conv, "_warned", set())
    model = accelerate(FNO((4, 4), 1, 1, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(torch.randn(1, 1, 8, 9))
        assert not caught
        model(torch.randn(1, 1, 9, 8))
    assert ["misplaces frequencies" in str(w.message) for w in caught] == [True]
    with pytest.warns(UserWarning, match="changes the resolution"):
        model(torch.randn(1, 1, 8, 8), output_shape=(12, 12))


@pytest.mark.parametrize("options", [{"factorization": "tucker"}, {"separable": True}])
def test_a_new_layer_is_dense(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SpectralConv(2, 2, (4, 4), **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"complex_data": True}, "complex"),
        ({"fno_block_precision": "mixed"}, "mixed"),
    ],
)
def test_other_layers_are_left_alone_and_reported(options, reason):
    model = torch.nn.ModuleDict(
        {"plain": Theirs(2, 2, (4, 4)), "other": Theirs(2, 2, (4, 4), **options)}
    )
    with pytest.warns(UserWarning, match=f"alone:\n  other: .*{reason}"):
        accelerate(model)
    assert type(model["other"]) is Theirs and type(model["plain"]) is not Theirs
    with pytest.raises(ValueError, match=next(iter(options))):
        SpectralConv(2, 2, (4, 4), **options)


def test_a_model_without_such_layers_is_reported():
    with pytest.warns(UserWarning, match="found no"):
        accelerate(torch.nn.Linear(2, 2))


@quiet
@pytest.mark.parametrize(
    "build", [SpectralConv, lambda *args: accelerate(Theirs(*args))], ids=["new", "accelerated"]
)
def test_adapters_compile_whole(build):
    torch.compiler.reset()
    layer = build(2, 2, (4, 4))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for grid in ((8, 10), (9, 12)):
        x = torch.randn(3, 2, *grid)
        assert_close(compiled(x), layer(x))
