"""Functions that stay in bfloat16 between ops, and expansions that add to an array."""

import copy

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch.registration import REVISION
from fredholm.ops.pointwise.mlp import mlp
from fredholm.ops.spectral.sampling import grid_spec
from fredholm.ops.spectral.transform import expand, expand_onto
from fredholm.ops.spectral.whole import Specs, operator_layer
from oracles import assert_close

BF16 = torch.bfloat16
SHAPES = [(131,), (40,), (1,), (9, 12), (8, 7), (3, 4, 5)]


def compare(function, inputs, dtypes, device):
    """With the same values in float32. `dtypes` are those of the first input and of the result."""
    u, *others = (t.to(device) for t in inputs)
    results = []
    for dtype, is_narrow in ((dtypes[0], dtypes[1] == BF16), (torch.float32, False)):
        given = [t.clone().requires_grad_() for t in (u.to(BF16).to(dtype), *others)]
        for _ in range(3):  # the last one is a replay
            out = function(*given, is_narrow)
            grad = torch.arange(out.numel(), device=device).sin().to(BF16).to(out).view_as(out)
            found = (out, *torch.autograd.grad(out, given, grad))
        results.append(found)
    assert [t.dtype for t in results[0]] == [*dtypes[::-1], *[torch.float32] * len(others)]
    for k, (narrow, wide) in enumerate(zip(*results, strict=True)):
        assert_close(narrow.float(), wide, 1e-2 if k < 2 else 1e-5)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, torch.float32), (torch.float32, BF16)])
@pytest.mark.parametrize("sizes", [(3, 70, 35, 132), (37, 8, 2, 45)])
def test_a_network_only_rounds_what_it_stores(sizes, dtypes, device):
    inputs, hidden, outputs, points = sizes
    shapes = [(2, inputs, points), (hidden, inputs), (hidden,), (outputs, hidden), (outputs,)]

    def function(*args):
        return mlp(*args[:-1], "gelu", 0.0, "bfloat16", args[-1])

    compare(function, [torch.randn(shape) / 3 for shape in shapes], dtypes, device)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_layer_only_rounds_what_it_stores(shape, device):
    basis, grid = fh.bases.Cosine((3,) * len(shape)), fh.Grid(shape, rule="midpoint")
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(5, 34, basis))
    specs = Specs(*layer._specs(grid), "bfloat16")
    inputs = [torch.randn(2, 5, *shape), torch.randn_like(layer.integral.weight)]
    inputs += [layer.weight.detach(), layer.bias.detach()]
    compare(lambda *a: operator_layer(*a[:-1], "gelu", 0.0, specs)[0], inputs, (BF16, BF16), device)


@pytest.mark.parametrize("rule", ["midpoint", "left"])
@pytest.mark.parametrize("shape", [*SHAPES, (2100,)])
def test_an_expansion_adds_to_each_node_once(shape, rule, dtype, device):
    basis, grid = fh.bases.Legendre((4,) * len(shape)), fh.Grid(shape, rule=rule)
    spec = grid_spec(basis._key, grid, grid._box, "evaluate")
    terms, total = (torch.randn(2, 3, *own).to(device, dtype) for own in (basis.shape, shape))
    expected = total + expand(terms, spec, shape)
    assert expand_onto(total, terms, spec) is total
    assert_close(total, expected)


def test_opcheck():
    shapes = [(2, 3, 5), (4, 3), (4,), (2, 4), (2,)]
    u, *others = (torch.rand(shape, requires_grad=True) for shape in shapes)
    for given, narrows in ((u, True), (u.detach().to(BF16).requires_grad_(), False)):
        call = (given, *others, "gelu", 0.0, "bfloat16", narrows, REVISION)
        torch.library.opcheck(torch.ops.fredholm.mlp.default, call)


@pytest.mark.gpu
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_model_under_autocast_saves_half_the_bytes(has_hook):
    model = fh.nn.NeuralOperator(1, 1, 16, fh.bases.Fourier((4, 4))).cuda()
    exact, u = copy.deepcopy(model), torch.randn(2, 1, 24, 20, device="cuda")
    if has_hook:  # which sees what it always has
        model.layers[1].register_forward_hook(lambda *_: None)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, torch.autocast("cuda", BF16):
        out = model(u)
    states = [t.dtype for t in saved if t.shape == (2, 16, 24, 20)]
    assert states == [torch.float32 if has_hook else BF16] * 5
    assert out.dtype == torch.float32
    for result in (out, exact(u)):
        (result - u - 2).square().sum().backward()
    assert_close(out, exact(u), 3e-2)
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 5e-2)
