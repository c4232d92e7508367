"""Every public function, on odd shapes, strides, dtypes, NaN and empty input.

Each gives what its twin gives for a contiguous float64 copy, or a clear error.
"""

import inspect
import math
import re
import traceback

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fredholm as fh
from invertible_cases import network

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def cosine(domain):
    return fh.bases.Cosine([2] * domain.points.shape[-1])


def some(u):
    return torch.cat([u[:2], u.new_ones(1, *u.shape[1:])])


def mlp(u, domain):
    torch.manual_seed(0)
    net = network(domain.points.shape[-1] + u.shape[1], 2).to(
        torch.promote_types(u.dtype, torch.float32)
    )
    return fh.kernel_integral(fh.kernels.MLP(net, ("y", "u_y")), u, domain, radius=0.45)


def synthesize(u, domain):
    sizes = [*u.shape[2:], 1, 1][: domain.points.shape[-1]]
    return fh.synthesize(u.reshape(*u.shape[:2], *sizes), fh.bases.Legendre(sizes), domain)


def smooth():
    return fh.kernels.Hammerstein(fh.kernels.Gaussian(0.2), torch.tanh)


CALLS = {
    "analyze": lambda u, d: fh.analyze(u, cosine(d), d),
    "synthesize": synthesize,
    "integrate": fh.integrate,
    "norm": lambda u, d: fh.norm(u, d, 1.5),
    "gradient": fh.gradient,
    "divergence": lambda u, d: fh.divergence(torch.stack([u] * d.points.shape[-1], 2), d),
    "curl": lambda u, d: fh.curl(torch.stack([u] * d.points.shape[-1], 2), d),
    "laplacian": fh.laplacian,
    "resample": lambda u, d: fh.resample(u, d, fh.Grid([3] * d.points.shape[-1], rule="gauss")),
    "kernel_integral": lambda u, d: fh.kernel_integral(fh.kernels.Matern(0.3, 1.5), u, d),
    "kernel_integral mlp": mlp,
    "find_neighbors": lambda u, d: fh.kernel_integral(
        smooth(), u, d, neighbors=fh.find_neighbors(d, 0.45)
    ),
    "distances": lambda u, d: fh.distances(u, some(u), d, norm=math.inf),
    "partition_of_unity": lambda u, d: fh.partition_of_unity(u, some(u), d, 9.0),
    "leray_schauder": lambda u, d: fh.leray_schauder(u, some(u), d, 9.0),
    "epsilon_net": lambda u, d: fh.epsilon_net(u, d, count=1, return_radii=True)[1],
    "blend": lambda u, d: fh.blend(u.flatten(1)[:, :1].expand(-1, u.shape[1]), u),
    "gavurin_integral": lambda u, d: fh.gavurin_integral(lambda at, step: at * step, 0 * u, u),
    "solve": lambda u, d: fh.solve(smooth(), u, d).value,
    "logdet": lambda u, d: fh.logdet(smooth(), d, u),
    "tikhonov": lambda u, d: fh.tikhonov(fh.kernels.Gaussian(0.2), u, d, ridge=0.1).value,
    "relative_error": lambda u, d: fh.relative_error(u, torch.ones_like(u), d),
}
# They take no function on a domain.
OTHERS = {
    "eigen",
    "certify",
    "clear_caches",
    "collate",
    "force_path",
    "quadrature_nodes",
    "record_paths",
}

LAYOUTS = {
    "plain": lambda u: u,
    "reversed axes": lambda u: (
        u.permute(*range(u.dim())[::-1]).contiguous().permute(*range(u.dim())[::-1])
    ),
    "gaps": lambda u: torch.stack([u, u], -1)[..., 1],
    "offset": lambda u: torch.cat([u.new_zeros(1), u.flatten()])[1:].view(u.shape),
    "expanded": lambda u: u[:1].expand_as(u),
}


def test_every_public_function_is_covered():
    public = {name for name in fh.__all__ if inspect.isfunction(getattr(fh, name))}
    assert public == {name.split()[0] for name in CALLS} | OTHERS


def has_no_answer(name, shape, kind):
    """For valid functions on a lattice of that shape."""
    if name == "curl" and len(shape) == 1:
        return True
    least = {"gradient": 2, "divergence": 2, "curl": 2, "laplacian": 3}.get(name, 0)
    spanned = [n for n in shape if n > 1 or kind != "points"]  # points drop a constant axis
    return min(spanned or [1]) < least


def is_clear(error):
    """Raised by the package itself, in whole sentences."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        "fredholm" in frame.filename
        and frame.line.startswith("raise")
        and re.search(r"[.?]$", str(error))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=60)
@given(
    batch=st.sampled_from([0, 1, 2, 5]),
    channels=st.sampled_from([0, 1, 2, 3, 17]),
    shape=st.sampled_from([(1,), (2,), (7,), (33,), (1, 3), (4, 5), (2, 3, 2)]),
    kind=st.sampled_from(["gauss", "midpoint", "points", "other size"]),
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from([*TOLERANCE, *TOLERANCE, torch.int32, torch.bool, torch.complex64]),
    bad=st.sampled_from([None, None, None, math.nan, math.inf]),
)
def test_the_twins_answer_or_a_clear_error(name, batch, channels, shape, kind, layout, dtype, bad):
    torch.manual_seed(batch + channels)
    domain = fh.Grid(
        [n + (kind == "other size") for n in shape], rule=kind if kind == "gauss" else "midpoint"
    )
    if kind == "points":
        domain = fh.Points(domain.points, domain.weights, bounds=(0, 1))
    u = torch.randn(batch, channels, *(domain.shape if kind == "points" else shape))
    if bad is not None:
        u.view(-1)[-1:] = bad
    u = LAYOUTS[layout](u.to(dtype))
    before = u.clone()
    try:
        out = CALLS[name](u, domain)
    except (TypeError, ValueError) as error:
        if not is_clear(error):
            raise
        is_valid = dtype in TOLERANCE and kind != "other size" and bad is None and u.numel() > 0
        assert not is_valid or has_no_answer(name, shape, kind), error
        return
    torch.testing.assert_close(u, before, equal_nan=True, rtol=0, atol=0)
    if dtype.is_complex:
        assert out.is_complex()
        return
    assert dtype in TOLERANCE
    with fh.force_path("reference"):
        expected = CALLS[name](u.double().contiguous(), domain)
    assert out.shape == expected.shape
    # Paths may differ in whether a bad sample gives NaN or infinity, but never hide it.
    spoilt = ~expected.isfinite()
    is_dropped = (out == 0) & (name == "analyze")  # as a mode is that the grid cannot resolve
    assert not out[spoilt & ~is_dropped].isfinite().any()
    fits = expected.abs() < torch.finfo(dtype).max * (1 - TOLERANCE[dtype])
    kept = fits & (out.isfinite() | (bad is None))
    scale = max([1.0, *expected[kept].abs().tolist()])
    assert ((out - expected)[kept].abs() <= TOLERANCE[dtype] * scale).all()
