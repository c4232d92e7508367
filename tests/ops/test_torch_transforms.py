"""Every op under torch's transforms, against the same transform of a plain formula."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import fredholm as fh
import oracles
import partition_oracles
import slice_oracles
from fredholm.ops.attention import attention
from fredholm.ops.partition.block import slice_block
from fredholm.ops.partition.slices import pool, spread
from fredholm.ops.pointwise.channels import mapped, normalised
from fredholm.ops.pointwise.mlp import mlp
from fredholm.ops.spectral.block import Block, block
from fredholm.ops.spectral.layer import layer
from fredholm.ops.spectral.mix import mix
from fredholm.ops.spectral.sampling import grid_spec
from fredholm.ops.spectral.whole import Specs, finite_rank, operator_layer
from integral_oracles import (
    RADIAL,
    dense,
    mlp_integrand,
    radial_integrand,
    sequential,
    with_parameters,
)
from oracles import as_function, assert_close, linear
from reduction_oracles import reduced

BASIS = fh.bases.Fourier((2, 3))
GRID = fh.Grid((5, 4), rule="left")
SPEC = grid_spec(BASIS._key, GRID, GRID._box, "evaluate")
SPECS = (grid_spec(BASIS._key, GRID, GRID._box, "measure"), SPEC, "float32")
SLICE_SHAPES = [(2, 2, 1, 5), (2, 4, 2)]  # of the keys and the matrix
BLOCK_SHAPES = [(2, 3, 4), (1, 4), (3, 2, 2), (5, 3, 3), (4, 3), (3, 1)]
BLOCK_OPTIONS = [SPEC, "gelu tanh identity", [0.0] * 3]
MATRICES = (1, 2, 3, 3)
SPHERE, HARMONICS = fh.Sphere((3, 5), rule="gauss"), fh.bases.Harmonics(3)
ON_SPHERE = oracles.harmonics(3, SPHERE.points)
gelu = torch.nn.functional.gelu


def on_points(op):
    return lambda x, p: op(x, BASIS, fh.Points(p.sigmoid(), torch.ones(4, dtype=p.dtype), (0, 1)))


def complex_product(a, b):
    (p, q), (r, s) = a[:, :, None].unbind(-1), b.unbind(-1)
    return torch.stack([p * r + q * s, p * s - q * r], -1).sum(1)


def of_finite_rank(u, matrices):
    mixed = (oracles.analyze(u, BASIS, GRID)[:, :, None] * matrices).sum(1)
    return oracles.synthesize(mixed, BASIS, GRID)


def of_block(u, w, b, c, w1, b1, w2, b2, skip):
    inner = gelu(linear(u, w, b) + oracles.synthesize(c, BASIS, GRID))
    return linear(u, skip, 0) + linear(linear(inner, w1, b1).tanh(), w2, b2)


NET = sequential([6, 3, 2, 1]).double()
GRAPH = fh.find_neighbors(fh.Grid(3, rule="left"), 0.3, query=fh.Grid(2, rule="left"))
ON_GRAPH = [None, None, GRAPH.offsets, GRAPH.indices]
NEAR = torch.tensor([[1.0, 0, 0], [0, 1, 1]], dtype=torch.float64)


def integral(kernel_of, integrand_of, *shapes, causal=False, on_graph=False):
    def ours(u, u_query, x, y, w, *values):
        options = {"u_query": u_query, "causal": causal, "neighbors": GRAPH if on_graph else None}
        query = fh.Points(x, torch.ones(2, dtype=x.dtype))
        return (
            fh.kernel_integral(kernel_of(*values), u, fh.Points(y, w.exp()), query=query, **options)
            + u_query
        )

    def formula(u, u_query, x, y, w, *values):
        def integrand(*args):
            return integrand_of(*values)(*args) * (NEAR[..., None] if on_graph else 1)

        return dense(integrand, u, u_query, x, y, w.exp(), causal=causal) + u_query

    return ours, formula, [(2, 1, 3), (2, 1, 2), (2, 2), (3, 2), (3,), *shapes]


def radial(name, **options):
    return integral(
        lambda s: RADIAL[name][0](s.exp()),
        lambda s: radial_integrand(name, s.exp()),
        (2,),
        **options,
    )


def network(output, **options):
    inputs, others = ("x", "y", "u_x", "u_y"), [p.detach() for p in NET.parameters()]

    def net(weight):
        return with_parameters(NET, [*others[:2], weight, *others[3:]])

    return integral(
        lambda w: fh.kernels.MLP(net(w), inputs, output),
        lambda w: mlp_integrand(net(w), inputs, output),
        (2, 3),
        **options,
    )


def reduction(name, **options):
    def kernel(a):
        if name == "softmax":
            return fh.kernels.Softmax(lambda x, y: (a * x * y).sum(-1))
        return fh.kernels.Linear(lambda x, y: (a * x * y).sum(-1))

    def ours(u, x, y, w, a):
        query, reduce = fh.Points(x, torch.ones_like(x[:, 0])), name.replace("softmax", "sum")
        return fh.kernel_integral(
            kernel(a), u, fh.Points(y, w.exp()), query=query, reduce=reduce, **options
        )

    def formula(u, x, y, w, a):
        k, u_y = ((a * x) @ y.T)[None, :, :, None], u.mT[:, None]
        weights = w.exp() * (NEAR if options else torch.ones_like(NEAR))
        return reduced(name, k if name == "softmax" else k * u_y, weights[None], u_y) * w[0]

    return lambda *t: ours(*t) * t[3][0], formula, [(2, 1, 3), (2, 2), (3, 2), (3,), (2,)]


def graph_attention():
    def ours(q, k, v, w):
        return attention(q, k, v, w.exp(), *ON_GRAPH, None, "float32")[0]

    def formula(q, k, v, w):
        scores = (q[:, :, None] * k[:, None]).sum(4) / 2**0.5
        out = reduced("softmax", scores, w.exp()[:, None] * NEAR, v[:, None, ..., 0])
        return out.mT[..., None]

    return ours, formula, [(1, 2, 2, 2), (1, 3, 2, 2), (1, 3, 2, 1), (1, 3)]


MESSAGES = torch.nn.Sequential(
    torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3), torch.nn.LayerNorm(3)
).double()


def messages():
    others, (sources, queries) = [p.detach() for p in MESSAGES.parameters()], GRAPH.edges

    def ours(u, x, y, e, weight, gain):
        net = with_parameters(MESSAGES, [weight, *others[1:4], gain, others[5]])
        domain, query = (fh.Points(t, torch.ones_like(t[:, 0])) for t in (y, x))
        kernel = fh.kernels.MLP(net, ("x-y", "edge", "u_y"))
        return fh.kernel_integral(kernel, u, domain, query=query, neighbors=GRAPH, edge_values=e)

    def formula(u, x, y, e, weight, gain):
        given = torch.cat([x[queries] - y[sources], e[0].T, u[0].T[sources]], 1)
        z = (given @ weight.T + others[1]).tanh() @ others[2].T + others[3]
        z = z - z.mean(1, keepdim=True)
        z = z / (z.square().mean(1, keepdim=True) + 1e-5).sqrt() * gain + others[5]
        return (z.T @ torch.eye(2, dtype=z.dtype)[queries])[None]

    return ours, formula, [(1, 1, 3), (2, 2), (3, 2), (1, 1, 3), (3, 4), (3,)]


def on_line(op, norm):
    def call(u, centers, w, *radius):
        domain = fh.Points(torch.tensor([[0.0], [0.2], [0.7], [1.0]], dtype=w.dtype), w.exp())
        widen = {"outside": "widen"} if radius else {}
        radii = [1 + r.sigmoid() for r in radius]
        return op(u, centers, domain, *radii, norm=norm, **widen) * w[0].exp()

    return call


def partition(name, norm, *shapes):
    ours, formula = (on_line(getattr(module, name), norm) for module in (fh, partition_oracles))
    return ours, formula, [(2, 1, 4), (3, 1, 4), (4,), *shapes]


def blending(rows):
    return (
        lambda w, v: fh.blend(w * NEAR, v),
        lambda w, v: ((w * NEAR)[..., None] * v).sum(1),
        [(2, 3), (rows, 3, 2)],
    )


# The op, its formula, and the shapes of its inputs.
CASES = {
    "analyze": (
        lambda u: fh.analyze(u, BASIS),
        lambda u: oracles.analyze(u, BASIS, GRID),
        [(2, 1, 5, 4)],
    ),
    "synthesize": (
        lambda c: fh.synthesize(c, BASIS, GRID),
        lambda c: oracles.synthesize(c, BASIS, GRID),
        [(2, 1, 3, 3)],
    ),
    "analyze_points": (on_points(fh.analyze), on_points(oracles.analyze), [(2, 1, 4), (4, 2)]),
    "synthesize_points": (
        on_points(fh.synthesize),
        on_points(oracles.synthesize),
        [(2, 1, 3, 3), (2, 4, 2)],
    ),
    "analyze_sphere": (
        lambda u: fh.analyze(u, HARMONICS, SPHERE),
        lambda u: (u.flatten(2) * SPHERE.weights) @ ON_SPHERE,
        [(2, 1, 3, 5)],
    ),
    "synthesize_sphere": (
        lambda c: fh.synthesize(c, HARMONICS, SPHERE),
        lambda c: (c @ ON_SPHERE.T).unflatten(2, SPHERE.shape),
        [(2, 1, 9)],
    ),
    "radial": radial("matern52"),
    "radial_causal": radial("gaussian", causal=True),
    "radial_graph": radial("cauchy", on_graph=True),
    "laplace": integral(
        fh.kernels.Laplace,
        lambda: lambda x, y, _, u: (x - y).norm(dim=-1, keepdim=True).log() * u / (-2 * torch.pi),
    ),
    "network": network("diagonal"),
    "network_causal": network("matrix", causal=True),
    "network_graph": network("integrand", on_graph=True),
    "callable": integral(
        lambda a: fh.kernels.Urysohn(lambda x, y, u: (a * x * y * u).sum(-1).sin()),
        lambda a: lambda x, y, _, u: (a * x * y * u).sum(-1, True).sin(),
        (2,),
    ),
    "logsumexp": reduction("logsumexp"),
    "max_graph": reduction("max", neighbors=GRAPH),
    "softmax": reduction("softmax"),
    "attention_graph": graph_attention(),
    "messages": messages(),
    "pool": (
        lambda *args: pool(*args, "float32"),
        slice_oracles.pool,
        [*SLICE_SHAPES, (2, 2, 3, 5), (2, 5)],
    ),
    "spread": (
        lambda *args: spread(*args, "float32"),
        slice_oracles.spread,
        [*SLICE_SHAPES, (2, 2, 4, 3)],
    ),
    "slice_block": (
        lambda u, w, *parameters: slice_block(u, w.exp(), *parameters)[0],
        lambda u, w, *parameters: slice_oracles.block(w.exp(), u, *parameters),
        BLOCK_SHAPES,
    ),
    "normalised": (normalised, slice_oracles.normalised, [(2, 3, 4)]),
    "mapped": (lambda u, w: mapped(u, w, "float32"), lambda u, w: w @ u, [(2, 3, 4), (2, 3)]),
    "distances_1": partition("distances", 1),
    "distances_3": partition("distances", 3),
    "distances_holder": partition("distances", fh.Holder(0, 0.5)),
    "leray_schauder": partition("leray_schauder", 2, (3,)),
    "blend_shared": blending(1),
    "blend": blending(2),
    "mix": (
        lambda a, b: mix(a, b, is_complex=True, conj_a=True),
        complex_product,
        [(2, 3, 2, 2), (3, 2, 2, 2)],
    ),
    "layer": (
        lambda *t: layer(*t, SPEC, "gelu", 0.0, "float32"),
        lambda u, w, b, c: gelu(linear(u, w, b) + oracles.synthesize(c, BASIS, GRID)),
        [(1, 1, 5, 4), (2, 1), (2,), (1, 2, 3, 3)],
    ),
    "block": (
        lambda *t: block(Block(*t, *BLOCK_OPTIONS), "float32"),
        of_block,
        [(1, 1, 5, 4), (2, 1), (2,), (1, 2, 3, 3), (1, 2), (1,), (2, 1), (2,), (2, 1)],
    ),
    "finite_rank": (
        lambda u, matrices: finite_rank(u, matrices, GRID.shape, Specs(*SPECS))[0],
        of_finite_rank,
        [(2, 1, 5, 4), MATRICES],
    ),
    "operator_layer": (
        lambda *t: operator_layer(*t, "gelu", 0.0, Specs(*SPECS))[0],
        lambda u, matrices, w, b: gelu(linear(u, w, b) + of_finite_rank(u, matrices)),
        [(2, 1, 5, 4), MATRICES, (2, 1), (2,)],
    ),
    "mlp": (
        lambda *t: mlp(*t, "gelu", 0.0, "float32"),
        lambda u, w1, b1, w2, b2: linear(gelu(linear(u, w1, b1)), w2, b2),
        [(2, 2, 3), (3, 2), (3,), (2, 3), (2,)],
    ),
}


def dual(f):
    def push(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return push


def backward_twice(f):
    def run(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(scalar(f)(x), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    return run


def scalar(f):
    return lambda x: f(x).sin().sum()


def stacked(f):
    return lambda x: func.vmap(f, in_dims=-1)(torch.stack([x, x / 2, -x], -1))


def pushed(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def by_backward(f):
    def gradient(x):
        x = x.requires_grad_()
        return torch.autograd.grad(scalar(f)(x), x, create_graph=True)[0]

    return gradient


TRANSFORMS = {
    "dual_of_backward": lambda f: dual(by_backward(f)),
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "dual": dual,
    "double_backward": backward_twice,
    "hessian": lambda f: func.hessian(scalar(f)),
    "jvp_of_jvp": lambda f: pushed(pushed(lambda x: f(x).sin())),
    "grad_of_jvp": lambda f: func.grad(scalar(pushed(f))),
    "grad_of_grad": lambda f: func.grad(scalar(func.grad(scalar(f)))),
    "vmap": stacked,
    "vmap_of_vmap": lambda f: stacked(stacked(f)),
    "vmap_of_grad": lambda f: stacked(func.grad(scalar(f))),
    "grad_of_vmap": lambda f: func.grad(scalar(stacked(f))),
}


def inputs_of(name):
    return [torch.randn(shape, dtype=torch.float64) for shape in CASES[name][2]]


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_transform_in_each_argument_and_in_all(name, transform):
    inputs = inputs_of(name)

    def one(f, i):
        return lambda x: f(*inputs[:i], x, *inputs[i + 1 :])

    def every(f):
        return lambda x: f(*[t * x[i] for i, t in enumerate(inputs)])

    for i, x in enumerate([*inputs, 1 + torch.rand(len(inputs), dtype=torch.float64)]):
        ours, formula = (
            TRANSFORMS[transform](one(f, i) if i < len(inputs) else every(f))
            for f in CASES[name][:2]
        )
        assert_close(ours(x), formula(x), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        *itertools.product(
            ["analyze", "mix", "layer", "operator_layer"], ["jvp_of_jvp", "vmap_of_grad", "jacfwd"]
        ),
        *itertools.product(["radial", "leray_schauder"], ["vmap_of_grad", "jacfwd"]),
    ],
)
def test_compiled_transform(name, transform):
    torch.compiler.reset()
    x, *rest = inputs_of(name)
    ours, formula = (TRANSFORMS[transform](lambda x, f=f: f(x, *rest)) for f in CASES[name][:2])
    assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), formula(x), 1e-9)


def test_per_sample_gradients_of_a_model():
    call, parameters = as_function(
        fh.nn.NeuralOperator(1, 1, 3, fh.bases.Cosine(4), n_layers=2).double()
    )
    u = torch.randn(3, 1, 1, 10, dtype=torch.float64)
    batched = func.vmap(func.grad(lambda p, x: call(x, *p).square().sum()), (None, 0))(
        parameters, u
    )
    for gradient, expected in zip(
        batched,
        torch.autograd.grad(call(u[1], *parameters).square().sum(), parameters),
        strict=True,
    ):
        assert_close(gradient[1], expected)


def test_tables_first_built_in_inference_mode_still_train():
    model, u = (
        fh.nn.NeuralOperator(1, 1, 3, fh.bases.Sine(4)),
        torch.randn(1, 1, 37, requires_grad=True),
    )
    grid = fh.Grid(37, rule="boole", bounds=(0, 7))
    with torch.inference_mode():
        expected = fh.norm(model(u, grid), grid)
    size = fh.norm(model(u, grid), grid)
    size.backward()
    assert torch.equal(size, expected) and u.grad.abs().sum() > 0


@pytest.mark.slow
def test_a_dual_tensor_that_enters_compiled_code_never_loses_its_tangent():
    """torch 2.16 runs such a call eagerly. Earlier ones compile it, and then we must refuse."""
    layer = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 2, fh.bases.Fourier(4))).requires_grad_(False)
    u, direction = torch.randn(2, 1, 2, 16)

    def model(v):
        return 2 * layer(v) + v

    expected = func.jvp(model, (u,), (direction,))[1]
    with forward_ad.dual_level():
        try:
            out = torch.compile(model)(forward_ad.make_dual(u, direction))
        except RuntimeError as error:
            assert "dual tensor was passed into" in str(error)
        else:
            torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, expected)
