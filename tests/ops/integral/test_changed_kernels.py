"""A kernel that a user has changed is called as written, and in-place code harms nothing."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import fredholm as fh
from integral_oracles import sequential
from kernel_cases import KERNELS, build, bump

GRID = fh.Grid(14, rule="midpoint")


def subclassed(kind):
    class Negated(kind):
        def forward(self, *args):
            return -super().forward(*args)

    return Negated


def hooked(kind):
    def make(*args):
        kernel = kind(*args)
        kernel.register_forward_hook(lambda module, args, out: -out)
        return kernel

    return make


def patched(kind):
    def make(*args):
        kernel = kind(*args)
        plain = kernel.forward
        kernel.forward = lambda *args: -plain(*args)
        return kernel

    return make


def jacobian_of(function, u):
    return torch.autograd.functional.jacobian(function, u).view(u.numel(), -1)


@pytest.mark.slow
@pytest.mark.parametrize("change", [subclassed, hooked, patched])
@pytest.mark.parametrize("name", KERNELS)
def test_a_negated_kernel_is_negated_everywhere(name, change):
    (plain, options), (changed, _) = build(name), build(name, change)
    plain, changed, u = plain.double(), changed.double(), torch.randn(1, 2, 14).double()

    def expected(u):
        return -fh.kernel_integral(plain, u, GRID, **options)

    assert_close(fh.kernel_integral(changed, u, GRID, **options), expected(u))
    solution = fh.solve(changed, u, GRID, **options).value
    assert_close(solution, u + expected(solution))
    log = (torch.eye(28) - jacobian_of(expected, u)).slogdet()[1]
    assert_close(fh.logdet(changed, GRID, u, **options)[0], log)


def test_a_changed_radial_kernel_sees_the_true_coordinates():
    class Tilted(fh.kernels.Gaussian):
        def forward(self, x, y, u_x=None, u_y=None):
            return super().forward(x, y) * y

    u = torch.randn(2, 1, 14)
    expected = fh.kernel_integral(fh.kernels.Gaussian(0.2), u * GRID.points.T.float(), GRID)
    assert_close(fh.kernel_integral(Tilted(0.2), u, GRID), expected)


def test_a_subclass_that_only_builds_stays_fused():
    class Narrow(fh.kernels.Gaussian):
        def __init__(self):
            super().__init__(nn.Parameter(torch.tensor(-2.0).exp()))
            parametrize.register_parametrization(self, "lengthscale", nn.Softplus())

    with fh.record_paths() as taken:
        fh.kernel_integral(Narrow(), torch.randn(1, 1, 14), GRID)
    assert taken == [("radial", "native")]


def test_solve_refuses_a_linear_kernel_that_reads_u():
    class Saturating(fh.kernels.Gaussian):
        def forward(self, x, y, u_x=None, u_y=None):
            return super().forward(x, y) * u_y.sigmoid()

    with pytest.raises(ValueError, match="should be linear in u"):
        fh.solve(Saturating(0.2), torch.randn(1, 1, 14), GRID)


class Adapted(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.extra = nn.Parameter(torch.full((outputs,), 0.3))

    def forward(self, x):
        return super().forward(x).tanh() + self.extra


def adapt(net):
    net[0] = Adapted(6, 5)


def hook_globally(net):
    return nn.modules.module.register_module_forward_hook(
        lambda module, args, out: 2 * out if module is net[1] else None
    )


@pytest.mark.parametrize(
    "change",
    [
        adapt,
        hook_globally,
        lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
        lambda net: net[1].register_forward_hook(lambda module, args, out: out + 1),
        lambda net: net.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    ],
)
def test_a_changed_network_is_called(change):
    net, u = sequential([6, 5, 2]), torch.randn(2, 2, 14)
    handle = change(net)

    def formula(*parts):
        shape = torch.broadcast_shapes(*[part.shape[:3] for part in parts])
        return net(torch.cat([part.expand(*shape, -1) for part in parts], -1))

    try:
        kernels = (fh.kernels.MLP(net), fh.kernels.Nonlinear(formula))
        found, expected = (fh.kernel_integral(kernel, u, GRID) for kernel in kernels)
        grads = [torch.autograd.grad(t.sum(), list(net.parameters())) for t in (found, expected)]
    finally:
        if hasattr(handle, "remove"):
            handle.remove()
    assert_close((found, grads[0]), (expected, grads[1]))


def test_attention_with_adapted_layers_has_the_right_determinant():
    kernel, u = fh.kernels.Attention(2), torch.randn(1, 2, 14).double()
    kernel.key, kernel.value = Adapted(2, 2), Adapted(2, 2)
    kernel.double()
    derivative = jacobian_of(lambda u: fh.kernel_integral(kernel, u, GRID), u)
    assert_close(fh.logdet(kernel, GRID, u)[0], (torch.eye(28) - derivative).slogdet()[1])


def test_attention_with_its_own_forward_is_a_plain_integrand():
    class Mean(fh.kernels.Attention):
        def forward(self, x, y, u_x=None, u_y=None):
            return self.value(u_y)

    kernel, u = Mean(2), torch.randn(3, 2, 14)
    expected = kernel.value(u.mean(2))[..., None].expand(-1, -1, 14)
    assert_close(fh.kernel_integral(kernel, u, GRID), expected)


def shifted(is_in_place):
    def k(x, y):
        y = y.sub_(0.5) if is_in_place else y - 0.5
        x = x.mul_(2) if is_in_place else x * 2
        return bump(x, y)

    return k


def urysohn(is_in_place):
    relu = nn.ReLU(inplace=is_in_place)
    return fh.kernels.Urysohn(lambda x, y, v: relu(v) * shifted(is_in_place)(x, y)[..., None])


IN_PLACE = {
    "hammerstein": lambda flag: fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), nn.ReLU(flag)),
    "function": lambda flag: fh.kernels.Hammerstein(
        fh.kernels.Gaussian(0.1), torch.relu_ if flag else torch.relu
    ),
    "linear": lambda flag: fh.kernels.Linear(shifted(flag)),
    "ridge": lambda flag: fh.kernels.Ridge(shifted(flag), shifted(flag), 0.5),
    "urysohn": urysohn,
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.3}])
@pytest.mark.parametrize("name", IN_PLACE)
def test_code_that_works_in_place_changes_nothing_else(name, options, dtype):
    grid, given = fh.Grid(14, rule="left"), torch.randn(2, 1, 14, dtype=dtype)
    mesh = fh.Points(grid.points.to(dtype), grid.weights.to(dtype))

    def results(kernel, domain):
        u = given.clone().requires_grad_()
        out = fh.kernel_integral(kernel, u, domain, **options)
        solution = fh.solve(kernel, u, domain, **options).value
        log = fh.logdet(kernel, domain, u, **options)
        assert torch.equal(u, given)
        return out, solution, log, torch.autograd.grad(out.sum() + solution.sum(), u)

    for domain in (grid, mesh):
        expected = results(IN_PLACE[name](False), domain)
        assert_close(results(IN_PLACE[name](True), domain), expected)
    assert fh.Grid(14, rule="left").points[0] == 0 == mesh.points[0]
