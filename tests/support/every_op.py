"""Calls that between them reach every op. Each takes a device, and gives work to repeat there."""

import copy
import functools

import torch
from torch import nn

import fredholm as fh
import models
from fredholm._check import cases
from fredholm.ops.search.radius import search_with_rim
from integral_oracles import sequential


def _with_gradients(function, *inputs):
    def work():
        out = function()
        return [out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)]

    return work


def _of_check(case, device):
    model, u = copy.deepcopy(case.model).to(device), case.input().to(device).requires_grad_()
    domain = case.domain.to(device) if isinstance(case.domain, fh.Points) else case.domain
    work = _with_gradients(lambda: model(u, domain), u, *model.parameters())
    return fh.force_path(None if case.path == "native" else case.path)(work)


def _of_models(name, device):
    model, u = models.trained(name).to(device), models.inputs().to(device)
    if isinstance(model, fh.nn.Flow):  # whose samples need a generator on the device
        return _with_gradients(lambda: model(u, models.FINER, project=True), *model.parameters())
    return lambda: list(models.with_gradients(model, u).values())


def _cloud(device, count=40, dimension=2):
    return fh.Points(torch.rand(count, dimension), torch.rand(count) / 20, (0, 1)).to(device)


def _on(make_domain, function, make_query=None):
    def prepare(device):
        domains = [make(device) for make in (make_domain, make_query) if make]
        u = torch.randn(2, 2, *domains[0].shape, device=device, requires_grad=True)
        return _with_gradients(lambda: function(u, *domains), u)

    return prepare


def _mapped_over_meshes(device):
    points, u = torch.rand(2, 30, 2, device=device), torch.randn(2, 1, 1, 30, device=device)

    def one(x, values):
        mesh = fh.Points(x, torch.ones_like(x[:, 0]))
        return fh.resample(fh.laplacian(values, mesh), mesh, fh.Points(x / 2, mesh.weights))

    return lambda: [torch.func.vmap(one)(points, u)]


def _surface(device):
    corners = torch.cat([torch.zeros(1, 3), torch.eye(3)]).to(device).requires_grad_()
    faces = torch.tensor([[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]], device=device)
    return _with_gradients(lambda: fh.Points.from_mesh(corners, faces).normals, corners)


def _slopes_of_a_network(device):
    kernel, mesh = (
        fh.kernels.MLP(sequential([8, 6, 2], nn.Tanh), output="diagonal"),
        _cloud(device, 9),
    )
    kernel, u = kernel.to(device), torch.randn(1, 2, 9, device=device, requires_grad=True)

    def slopes():
        out = fh.kernel_integral(kernel, u, mesh)
        return torch.autograd.grad(out.square().sum(), u, create_graph=True)[0]

    return _with_gradients(slopes, u)


def _convolution(device):
    length, u = torch.tensor(0.3, device=device), torch.randn(2, 2, 6, 8, device=device)
    kernel, inputs = fh.kernels.Cauchy(length), [t.requires_grad_() for t in (length, u)]
    work = _with_gradients(lambda: fh.kernel_integral(kernel, u, _periodic(device)), *inputs)
    return fh.force_path("fft")(work)


def _rim(device):
    x = torch.rand(30, 2, device=device)
    return lambda: search_with_rim(x, x, 0.3, x.new_full((), 1e-2))[::2]


def _resized(size, device):
    layer = fh.interop.SpectralConv(2, 2, (4,) * len(size)).to(device)
    u = torch.randn(1, 2, *[8] * len(size), device=device, requires_grad=True)
    return _with_gradients(lambda: layer(u, size) + layer.transform(u, size), u)


def _periodic(device):
    return fh.Grid((6, 8), rule="left")


def _sphere(device):
    return fh.Sphere((6, 12), rule="gauss")


def _directions(device):
    return fh.Points(nn.functional.normalize(torch.randn(20, 3)), torch.ones(20)).to(device)


def _filtered(u, domain, basis):
    return fh.synthesize(fh.analyze(u, basis, domain), basis, domain)


_GAUSSIAN = fh.kernels.Gaussian(0.2)
with torch.random.fork_rng([]):
    torch.manual_seed(0)
    _CASES = list(cases.small())

CALLS = {
    **{case.name: functools.partial(_of_check, case) for case in _CASES},
    **{name: functools.partial(_of_models, name) for name in models.MODELS},
    "laplacian on points": _on(_cloud, fh.laplacian),
    "laplacian on a grid": _on(_periodic, fh.laplacian),
    "gradient on a grid": _on(_periodic, fh.gradient),
    "gradient by differences": _on(lambda _: fh.Grid((7, 9), rule="midpoint"), fh.gradient),
    "gradient on a sphere": _on(_sphere, fh.gradient),
    "points to points": _on(_cloud, fh.resample, _cloud),
    "points to a grid": _on(_cloud, fh.resample, _periodic),
    "a grid to points": _on(_periodic, fh.resample, _cloud),
    "a grid to a finer one": _on(_periodic, fh.resample, lambda _: fh.Grid((9, 20), rule="left")),
    "a sphere to points": _on(_sphere, fh.resample, _directions),
    "harmonics on points": _on(
        _directions, functools.partial(_filtered, basis=fh.bases.Harmonics(3))
    ),
    "all harmonics": _on(
        lambda _: fh.Sphere((64, 128), rule="gauss"),
        lambda u, sphere: _filtered(u[:1, :1], sphere, fh.bases.Harmonics(63)),
    ),
    "a Sobolev norm": _on(_cloud, lambda u, mesh: fh.norm(u, mesh, fh.Sobolev(1))),
    "a net": _on(_cloud, lambda u, mesh: u[fh.epsilon_net(u, mesh, count=2)]),
    "a linear equation": _on(_cloud, lambda u, mesh: fh.solve(_GAUSSIAN, u, mesh).value),
    "a Volterra equation": _on(
        lambda _: fh.Grid(20, rule="trapezoid"),
        lambda u, grid: fh.solve(_GAUSSIAN, u, grid, causal=True).value,
    ),
    "a convolution": _convolution,
    "meshes under vmap": _mapped_over_meshes,
    "normals": _surface,
    "slopes of a network": _slopes_of_a_network,
    "a search with its rim": _rim,
    "a resized line": functools.partial(_resized, (12,)),
    "a resized plane": functools.partial(_resized, (12, 6)),
}
