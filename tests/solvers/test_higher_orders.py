"""`solve` under forward mode, vmap and second derivatives, against torch's dense algebra."""

import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev

import fredholm as fh
from oracles import assert_close

K, F64 = fh.kernels, torch.float64
GRID = fh.Grid(9, rule="gauss")
KERNELS = {
    "radial": lambda p: p[0] * K.Gaussian(p[1]),
    "formula": lambda p: K.Linear(lambda x, y: p[0] * (p[1] * x + y * y).sin()),
    "hammerstein": lambda p: K.Hammerstein(K.Matern(p[1], 2.5), lambda v: (p[0] * v).tanh()),
    "nonlinear": lambda p: K.Nonlinear(lambda x, y, a, b: p[0] * (p[1] * a - b * y + x).cos()),
}


def ours(name, p, f, **options):
    return fh.solve(KERNELS[name](p), f, GRID, **options).value


def unrolled(name, p, f):
    u, kernel, x = f, KERNELS[name](p), GRID.points
    for _ in range(45):
        a, b = u.mT[:, :, None], u.mT[:, None]
        k = kernel(x[None, :, None], x[None, None], a, b)
        u = f + ((k * b if kernel._multiplies else k) * GRID.weights[:, None]).sum(2).mT
    return u


def inputs():
    return torch.tensor([0.4, 0.7], dtype=F64), torch.randn(2, 1, 9, dtype=F64)


def loss(solver, name):
    return lambda p, f: solver(name, p, f).sin().square().sum()


TRANSFORMS = {
    "grad": lambda s, name: grad(loss(s, name), (0, 1)),
    "jacfwd": lambda s, name: jacfwd(lambda p, f: s(name, p, f), (0, 1)),
    "jacrev": lambda s, name: jacrev(lambda p, f: s(name, p, f), (0, 1)),
    "hessian": lambda s, name: hessian(loss(s, name), (0, 1)),
    "forward twice": lambda s, name: jacfwd(jacfwd(loss(s, name))),
    "autograd": lambda s, name: lambda *a: torch.autograd.functional.hessian(loss(s, name), a),
    "vmap f": lambda s, name: (
        lambda p, f: torch.vmap(lambda g: s(name, p, g))(torch.stack([f, -2 * f, f]))
    ),
    "vmap grad": lambda s, name: (
        lambda p, f: torch.vmap(grad(loss(s, name)), (0, None))(torch.stack([p, p / 2]), f)
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(name, transform):
    given = inputs()
    found, expected = (TRANSFORMS[transform](s, name)(*given) for s in (ours, unrolled))
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


def test_dual_numbers_and_third_derivatives():
    (p, f), results = inputs(), []
    for solver in (ours, unrolled):
        with forward_ad.dual_level():
            out = solver("hammerstein", forward_ad.make_dual(p, p), forward_ad.make_dual(f, f**2))
            tangent = forward_ad.unpack_dual(out).tangent
        value = loss(solver, "hammerstein")(leaf := p.clone().requires_grad_(), f)
        for _ in range(3):
            value = torch.autograd.grad(value, leaf, create_graph=True)[0].prod()
        results.append((tangent, value))
    torch.testing.assert_close(*results)


def test_second_derivatives_in_the_points_of_a_causal_complex_equation():
    def value(x, a):
        kernel = K.Linear(lambda x, y: (1j * a * (x - 2 * y)).exp())
        return fh.solve(kernel, x.T[None].cos(), fh.Points(x, x[:, 0] / 5), causal="strict").value

    x, a = torch.linspace(0.1, 1, 5, dtype=F64)[:, None], torch.tensor(0.8, dtype=F64)
    assert torch.autograd.gradgradcheck(
        value, [x.requires_grad_(), a.requires_grad_()], fast_mode=True
    )


def test_gauss_newton_recovers_a_large_equation_from_other_points():
    grid, seen = fh.Grid((50, 45), rule="midpoint"), fh.Points(torch.rand(12, 2), torch.ones(12))
    f, truth = (5 * grid.points[:, 0]).sin().view(1, 1, 50, 45), torch.tensor([-3, 0.2], dtype=F64)

    def observed(p):
        return fh.solve(KERNELS["radial"](p), f, grid).at(seen).flatten()

    data, p = observed(truth), 0.8 * truth
    for _ in range(5):
        p = (
            p
            - torch.linalg.lstsq(jacfwd(observed)(p), (observed(p) - data)[:, None]).solution[:, 0]
        )
    assert_close(p, truth, 1e-8)


@pytest.mark.parametrize("transform", ["grad", "jacfwd", "autograd"])
def test_a_tensor_that_cannot_be_followed_is_refused(transform):
    def solver(_, p, f):
        box = types.SimpleNamespace(p=p)
        return fh.solve(K.Linear(lambda x, y: box.p[0] * x * y), f, GRID).value

    with pytest.raises(RuntimeError, match="reads a tensor through an object"):
        TRANSFORMS[transform](solver, None)(*inputs())


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_kriging_is_preconditioned_in_both_directions(dtype):
    x, weights = torch.rand(1500, 2, dtype=dtype), torch.ones(1500, dtype=dtype)
    weights[::10], f = 0, torch.randn(2, 1, 1500, dtype=dtype, requires_grad=True)
    mesh, kernel = fh.Points(x, weights), -100 * K.Matern(0.2, 1.5)
    solution = fh.solve(kernel, f, mesh, method="gmres")
    matrix = torch.eye(1500) - fh.IntegralOperator(kernel, mesh).matrix(F64)
    expected = torch.linalg.solve(matrix, (f * weights).double().mT).mT
    assert solution.steps.max() < 60
    assert_close(solution.value.double(), expected, 1e-3)
    assert_close(
        *[torch.autograd.grad(u.sin().sum(), f)[0] for u in (solution.value, expected)], 2e-3
    )


def test_kriging_with_little_noise_ends_at_the_rounding_of_its_sums():
    x = torch.rand(900, 2, dtype=F64)
    mesh, kernel, f = (
        fh.Points(x, x[:, 0] ** 0),
        -1e6 * K.Matern(0.3, 1.5),
        torch.randn(1, 1, 900, dtype=F64),
    )
    matrix = torch.eye(900) - fh.IntegralOperator(kernel, mesh).matrix()
    assert_close(
        1e3 * fh.solve(kernel, f, mesh).value, 1e3 * torch.linalg.solve(matrix, f.mT).mT, 1e-6
    )
