"""What each of two gloo ranks runs for test_distributed.py, comparing with one process."""

import copy
import datetime
import json
import math
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn

import fredholm as fh
from invertible_cases import network

F64, COUNT = torch.float64, 23
BASIS = fh.bases.Fourier((3, 3))


def own():
    return [slice(0, 9), slice(9, None)][dist.get_rank()]


def kernel(make, **options):
    return lambda: fh.nn.KernelIntegral(make(), 2, **options)


def on_trees(make):
    def made():
        layer = make().double()

        def call(u, domain):
            with fh.force_path("multipole"):
                return layer(u, domain)

        return call

    return made


def with_centers(op, *args, **options):
    def make():
        centers = torch.randn(4, 2, COUNT, dtype=F64)
        return lambda u, d: op(
            u, centers[..., own()] if d._is_sharded else centers, d, *args, **options
        )

    return make


def inverse():
    layers = fh.nn.InjectiveReLU(2, BASIS), fh.nn.BijectiveFiniteRank(4, BASIS, "dense")
    chain = fh.nn.Chain(*layers).double()
    return lambda u, d: chain.inverse(chain(u, d), d).square()


def swapped_parameters():
    layer = kernel(lambda: fh.kernels.Gaussian(nn.Parameter(torch.tensor(0.3))))().double()
    state = {"kernel.lengthscale": torch.tensor(0.7, dtype=F64)}
    return lambda u, d: torch.func.functional_call(layer, state, (u, d))


SHARDED = {
    "functional_call": swapped_parameters,
    "integrate": lambda: fh.integrate,
    "norm": lambda: lambda u, d: fh.norm(u, d, 3),
    "analyze": lambda: lambda u, d: fh.analyze(u, fh.bases.Legendre((2, 3)), d),
    "synthesize": lambda: lambda u, d: fh.synthesize(fh.analyze(u, BASIS, d) ** 2, BASIS, d),
    "convolution": lambda: fh.nn.FiniteRank(2, 3, BASIS),
    "product": lambda: fh.nn.FiniteRank(
        2, 3, fh.bases.Product(fh.bases.Fourier(3), fh.bases.Legendre(2))
    ),
    "custom": lambda: fh.nn.FiniteRank(2, 3, fh.bases.Custom(3, network(2, 3)), "dense"),
    "neural_operator": lambda: fh.nn.NeuralOperator(2, 1, 4, BASIS, 2),
    "slice_attention": lambda: fh.nn.OperatorLayer(fh.nn.SliceAttention(2, slices=3, heads=1)),
    "mesh_transformer": lambda: fh.nn.MeshTransformer(
        2, 1, 6, dimension=2, n_layers=2, slices=3, heads=2
    ),
    "bijective": lambda: fh.nn.Chain(fh.nn.BijectiveFiniteRank(2, BASIS), reversible=True),
    "inverse": inverse,
    "log_jacobian": lambda: (
        fh.nn.BijectiveFiniteRank(2, BASIS, activation="smooth_leaky_relu").double().log_jacobian
    ),
    "flow": lambda: fh.nn.Flow(BASIS, 2, fh.nn.BijectiveFiniteRank(2, BASIS)),
    "gaussian": kernel(lambda: fh.kernels.Gaussian(nn.Parameter(torch.tensor(0.3)))),
    "radius": kernel(lambda: fh.kernels.Matern(0.3, 1.5), radius=0.3),
    "causal": kernel(
        lambda: fh.kernels.Hammerstein(fh.kernels.Cauchy(1.0), network(2, 2)), causal=True
    ),
    "mlp": lambda: fh.nn.OperatorLayer(kernel(lambda: fh.kernels.MLP(network(8, 2)))()),
    "callable": kernel(lambda: fh.kernels.Nonlinear(lambda x, y, a, b: (x * a - y * b).sin())),
    "gradient": lambda: lambda u, d: fh.gradient(u, d).flatten(1, 2),
    "singular": kernel(
        lambda: fh.kernels.Linear(lambda x, y: 1 / (x - y).norm(dim=-1)), skip_self=True
    ),
    "laplace": kernel(fh.kernels.Laplace),
    "multipole": on_trees(
        kernel(lambda: fh.kernels.Matern(nn.Parameter(torch.tensor(0.3)), 0.5), tol=1e-12)
    ),
    "attention": kernel(lambda: fh.kernels.Attention(2)),
    "local_attention": kernel(lambda: fh.kernels.Attention(2), count=4),
    "softmax": kernel(lambda: fh.kernels.Softmax(fh.kernels.Gaussian(0.2))),
    "periodic": kernel(lambda: fh.kernels.Gaussian(0.2), radius=0.3, periodic=True),
    **{
        name: kernel(lambda: fh.kernels.Gaussian(0.2), radius=0.4, reduce=name)
        for name in ("mean", "logsumexp", "max")
    },
    **{f"distances_{p}": with_centers(fh.distances, norm=p) for p in (1, 2, math.inf)},
    "leray_schauder": with_centers(fh.leray_schauder, 5.0),
}


def sharded_case(name, meshes):
    points = torch.rand(*meshes, COUNT, 2, dtype=F64)
    weights = torch.rand(*meshes, COUNT, dtype=F64) / COUNT
    weights[..., 3] = 0
    u, op = torch.randn(3, 2, COUNT, dtype=F64), SHARDED[name]()
    parameters = list(op.double().parameters()) if isinstance(op, nn.Module) else []

    def run(rows, wrap):
        leaves = [
            t.clone().requires_grad_()
            for t in (u[..., rows], points[..., rows, :], weights[..., rows])
        ]
        domain = wrap(fh.Points(*leaves[1:], bounds=(0, 1)))
        out = op(leaves[0], domain)
        is_shared = out.shape[-1] != domain.shape[0]
        loss = out.sin().sum() / (2 if is_shared and domain._is_sharded else 1)
        grads = torch.autograd.grad(loss, leaves + parameters, materialize_grads=True)
        return out, is_shared, [grads[0], grads[1].mT, grads[2]], grads[3:]

    whole, is_shared, by_point, shared = run(slice(None), lambda domain: domain)
    part, _, own_by_point, own_shared = run(own(), fh.Sharded)
    for grad in own_shared:
        dist.all_reduce(grad)
    expected = [
        whole if is_shared else whole[..., own()],
        *[g[..., own()] for g in by_point],
        *shared,
    ]
    torch.testing.assert_close([part, *own_by_point, *own_shared], expected, rtol=1e-8, atol=1e-9)


def only_coefficients_travel():
    sizes, reduce = [], dist.all_reduce
    mesh = fh.Sharded(fh.Points(torch.rand(500, 2), torch.ones(500), bounds=(0, 1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_reduce", lambda t, *args: sizes.append(t.numel()) or reduce(t, *args)
        )
        patch.setattr(dist, "broadcast", None)
        fh.nn.FiniteRank(2, 5, BASIS)(
            torch.randn(3, 2, 500, requires_grad=True), mesh
        ).sum().backward()
    assert sizes == [3 * 2 * 9] * 2


def on_the_sphere():
    points = nn.functional.normalize(torch.randn(COUNT, 3, dtype=F64))
    weights, u = torch.rand(COUNT, dtype=F64), torch.randn(3, 2, COUNT, dtype=F64)
    model = fh.nn.NeuralOperator(2, 1, 4, fh.bases.Harmonics(3), 2).double()
    whole = model(u, fh.Points(points, weights))
    part = model(u[..., own()], fh.Sharded(fh.Points(points[own()], weights[own()])))
    expected, found = (
        torch.autograd.grad(t.sin().sum(), model.parameters()) for t in (whole, part)
    )
    for grad in found:
        dist.all_reduce(grad)
    torch.testing.assert_close([part, *found], [whole[..., own()], *expected])


def normals_travel():
    normals = nn.functional.normalize(torch.randn(COUNT, 2), dim=1)
    points, weights, u = torch.rand(COUNT, 2), torch.rand(COUNT), torch.randn(1, 1, COUNT)
    part = fh.Sharded(fh.Points(points[own()], weights[own()], normals=normals[own()]))
    assert torch.equal(part.normals, normals[own()])
    assert torch.equal(part._fetched(u[..., own()], range(2))[1].normals, normals)
    with pytest.raises(ValueError, match="the normals None on rank 1"):
        fh.Sharded(fh.Points(points, weights, normals=None if dist.get_rank() else normals))


def refusals():
    points, u = torch.rand(5, 2), torch.ones(1, 1, 5)
    mesh, gaussian = (
        fh.Sharded(fh.Points(points, torch.ones(5), bounds=(0, 1))),
        fh.kernels.Gaussian(1.0),
    )
    for call in (
        lambda: fh.solve(gaussian, u, mesh),
        lambda: fh.logdet(gaussian, mesh),
        lambda: fh.resample(u, mesh, fh.Grid((2, 2), rule="left")),
        lambda: fh.epsilon_net(u, mesh),
        lambda: fh.find_neighbors(mesh, 0.1),
        lambda: fh.nn.Contractive(gaussian)(u, mesh),
        lambda: fh.certify(fh.nn.FiniteRank(1, 1, BASIS), mesh),
        lambda: fh.nn.NeuralOperator(1, 1, 2, BASIS)(u, mesh, mesh.local),
        lambda: fh.nn.Mixture.from_data(nn.Identity, u, mesh),
        lambda: fh.bases.Custom.from_data(u, mesh, 1),
    ):
        with pytest.raises(TypeError, match="needs all points on one rank"):
            call()
    with pytest.raises(ValueError, match="compares neighbouring points"):
        fh.norm(u, mesh, fh.Sobolev(1))
    with pytest.raises(ValueError, match=r"the bounds .* on rank 1"):
        fh.Sharded(fh.Points(points, torch.ones(5), bounds=(0, 1 + dist.get_rank())))


GRID = fh.Grid(8, rule="midpoint")
LINE = fh.bases.Cosine(3)


def mixture(u):
    """Each rank leaves the other's expert idle, and nobody uses the third."""
    centers = torch.cat([u[:1], u[-1:], u[:1] + 50])
    return fh.nn.Mixture.from_centers(
        lambda: fh.nn.NeuralOperator(1, 1, 2, LINE, 1), centers, GRID, 3.0, center_kind="trainable"
    )


MODELS = {
    "neural_operator": lambda u: fh.nn.NeuralOperator(1, 1, 4, LINE, 2),
    "kernel": lambda u: fh.nn.OperatorLayer(fh.nn.KernelIntegral(fh.kernels.MLP(network(4, 1)), 1)),
    "equation": lambda u: fh.nn.IntegralEquation(
        fh.kernels.Gaussian(nn.Parameter(torch.tensor([0.1])))
    ),
    "mixture": mixture,
    "transformer": lambda u: fh.nn.GeneralizedTransformer.from_data(u, u.sin(), GRID, count=2),
    "leray_schauder": lambda u: fh.nn.LeraySchauderOperator.from_data(u, u.sin(), GRID, count=4),
    "gavurin": lambda u: fh.nn.GavurinOperator.from_data(u, u.sin(), GRID, count=2),
    "chain": lambda u: fh.nn.Chain(
        fh.nn.BijectiveFiniteRank(1, LINE), fh.nn.Contractive(fh.kernels.Gaussian(0.1), 1)
    ),
    "flow": lambda u: fh.nn.Flow.from_data(u, GRID, LINE, 2, hidden_features=4),
}


def parallel_case(name, wrapper):
    from torch.distributed.fsdp import fully_shard

    u = torch.randn(8, 1, 8, dtype=F64) / 2 + 10 * (torch.arange(8) >= 4).view(8, 1, 1)
    alone = MODELS[name](u).double()
    together = copy.deepcopy(alone)
    if wrapper == "fsdp":
        mesh = dist.init_device_mesh("cpu", (2,))
        for part in [
            *getattr(together, "experts", []),
            *[
                p
                for p in together.modules()
                if isinstance(p, fh.nn.OperatorLayer) and name == "neural_operator"
            ],
        ]:
            fully_shard(part, mesh=mesh)
        fully_shard(together, mesh=mesh)
    wrapped = nn.parallel.DistributedDataParallel(together) if wrapper == "ddp" else together
    for model, batch in ((alone, u), (wrapped, u.chunk(2)[dist.get_rank()])):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch, GRID).cos().mean().backward()
            optimizer.step()
    found = [p.full_tensor() if wrapper == "fsdp" else p for p in together.parameters()]
    torch.testing.assert_close(found, list(alone.parameters()), rtol=1e-9, atol=1e-11)


CASES = {
    **{
        f"{name}-{len(meshes)}": lambda name=name, meshes=meshes: sharded_case(name, meshes)
        for name in SHARDED
        for meshes in ((), (3,))
    },
    "only_coefficients_travel": only_coefficients_travel,
    "on_the_sphere": on_the_sphere,
    "normals_travel": normals_travel,
    "refusals": refusals,
    **{
        f"{wrapper}-{name}": lambda name=name, wrapper=wrapper: parallel_case(name, wrapper)
        for wrapper in ("ddp", "fsdp")
        for name in MODELS
    },
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, world_size=2, rank=rank)
    failures = {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            case()
        except Exception:
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    os._exit(0)  # FSDP2 keeps gloo's threads running, and they can abort Python's own exit
