"""A user's function through `kernel_integral`, against the same on every pair in memory."""

import inspect

import pytest
import torch
from torch.nn import functional

import fredholm as fh
from fredholm.ops.formula import scalars

OWN_TESTS = ("where", "masked_fill", "full_like", "heaviside", "floor_divide")


def listed(*tables):
    """Each name, with torch's function and its number of tensors."""
    for names, rule in (item for table in tables for item in table.items()):
        for name in names.split():
            owners = (torch, functional, torch.special)
            function = next((getattr(o, name) for o in owners if hasattr(o, name)), None)
            if function is None or name in OWN_TESTS or "bessel" in name or name.startswith("_"):
                continue
            given = inspect.signature(rule).parameters.values()
            count = sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in given)
            count = count or (
                2
                if "mum" in name
                or name == "fmod"
                or name[-1] == "2"
                or rule in scalars.TESTS.values()
                else 1
            )
            yield pytest.param(name, function, 3 if name in ("clamp", "clip") else count, id=name)


def dense_sum(function, x, y, weights, u, *parameters, kept=None):
    """function(x, y, u_y, *parameters) is the integrand. x and y are (points, d)."""
    values = function(x[None, :, None], y[None, None], u.mT[:, None], *parameters)
    values = values[..., None] if values.dim() == 3 else values
    values = values if kept is None else values.where(kept[..., None], 0)
    return (values * weights[:, None]).sum(2).mT.expand(len(u), -1, len(x))


def fused_sum(function, x, y, weights, u, *parameters, **options):
    kernel = fh.kernels.Urysohn(lambda x, y, u_y: function(x, y, u_y, *parameters))
    query = fh.Points(x, torch.ones(len(x), dtype=x.dtype, device=x.device))
    return fh.kernel_integral(kernel, u, fh.Points(y, weights), query=query, **options)


def inputs(*parameters, queries=7, sources=9, dimension=3, batch=2):
    """x, y, the weights, u and the parameters, in float64."""
    shapes = [(queries, dimension), (sources, dimension), (sources,), (batch, dimension, sources)]
    return [torch.rand(shape).double() + 0.1 for shape in (*shapes, *parameters)]


def derivatives(function, tensors, orders):
    """The value, and then each order's gradients of a fixed mix of the order before."""
    tensors = [t.detach().requires_grad_() for t in tensors]
    found = [function(*tensors)]
    for _ in range(orders):
        flat = (torch.view_as_real(found[-1]) if found[-1].is_complex() else found[-1]).flatten()
        if not flat.requires_grad:
            found.append(torch.cat([torch.zeros_like(t).flatten() for t in tensors]))
            continue
        mix = torch.arange(len(flat), device=flat.device).double().sin().to(flat.dtype)
        grads = torch.autograd.grad(flat @ mix, tensors, create_graph=True, materialize_grads=True)
        found.append(torch.cat([g.flatten() for g in grads]))
    return [t.detach() for t in found]


def assert_same(found, expected, tolerance=1e-9):
    for order, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape and ours.is_complex() == theirs.is_complex()
        error = (ours.cpu() - theirs).abs().max()
        assert error <= tolerance * (theirs.abs().max() + 1e-3), f"order {order} is off by {error}"


def assert_fused(function, tensors, orders=2, dtype=torch.float64, device="cpu"):
    tensors = [t.to(dtype).double() for t in tensors]
    with fh.record_paths() as taken:
        given = [t.to(device, dtype) for t in tensors]
        found = derivatives(lambda *args: fused_sum(function, *args), given, orders)
    assert set(taken) == {("kernel_integral", "formula"), ("formula", "native")}
    expected = derivatives(lambda *args: dense_sum(function, *args), tensors, orders)
    assert_same(found, expected, 1e-9 if dtype == torch.float64 else 2e-4)
