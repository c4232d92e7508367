"""Each error names the argument, its value and a remedy, and comes before any op runs."""

import math

import pytest
import torch

import fredholm as fh
from fredholm import kernels
from fredholm.bases import Cosine, Custom, Fourier, Legendre, Wavelet
from fredholm.nn import FiniteRank, NeuralOperator, OperatorLayer

GRID = fh.Grid((4, 5), rule="left")
U = torch.zeros(2, 3, 4, 5)
X, W = torch.rand(6, 2), torch.ones(6)
BASIS = Fourier((2, 2))

GAUSSIAN, LINEAR = kernels.Gaussian(0.1), torch.nn.Linear(10, 2)
NEIGHBORS = fh.find_neighbors(fh.Grid(3, rule="left"), 0.5)

VALUE_ERRORS = {
    "lengthscale is 0": lambda: kernels.Gaussian(0),
    "lengthscale is nan": lambda: kernels.Cauchy((1, math.nan)),
    r"lengthscale is \[1.0, -1.0\]": lambda: kernels.Wendland(torch.tensor([1.0, -1.0])),
    "lengthscale has 3 entries.*2 coordinates": lambda: fh.kernel_integral(
        kernels.Gaussian((1, 2, 3)), U, GRID
    ),
    "nu is 2.2": lambda: kernels.Matern(1, 2.2),
    "radius is -1": lambda: fh.kernel_integral(GAUSSIAN, U, GRID, radius=-1),
    "radius is nan": lambda: fh.find_neighbors(GRID, math.nan),
    "radius and count are both None": lambda: fh.find_neighbors(GRID),
    "count is 0": lambda: fh.find_neighbors(GRID, count=0),
    "radius is 1.0, and neighbors": lambda: fh.kernel_integral(
        GAUSSIAN, U, GRID, radius=1, neighbors=NEIGHBORS
    ),
    "neighbors joins 3 queries to 3 points.*20": lambda: fh.kernel_integral(
        GAUSSIAN, U, GRID, neighbors=NEIGHBORS
    ),
    "causal is 'yes'": lambda: fh.kernel_integral(GAUSSIAN, U, GRID, causal="yes"),
    "u_query is None.*MLP.*resample": lambda: fh.kernel_integral(
        kernels.MLP(LINEAR), U, GRID, query=fh.Points(X, W)
    ),
    r"u_query is \(1, 3, 4, 5\)": lambda: fh.kernel_integral(GAUSSIAN, U, GRID, u_query=U[:1]),
    "inputs is 'xy'": lambda: kernels.MLP(LINEAR, "xy"),
    r"inputs is \('x', 'x'\)": lambda: kernels.MLP(LINEAR, ("x", "x")),
    "output is 'vector'": lambda: kernels.MLP(LINEAR, output="vector"),
    "net takes 10 features.*first layer 4": lambda: fh.kernel_integral(
        kernels.MLP(LINEAR, ("x", "y")), U, GRID
    ),
    "net gives 2 features.*'diagonal'": lambda: fh.kernel_integral(
        kernels.MLP(LINEAR, output="diagonal"), U, GRID
    ),
    "net gives 2 features.*'matrix'": lambda: fh.kernel_integral(
        kernels.MLP(LINEAR, output="matrix"), U, GRID
    ),
    "MLP, which is not linear": lambda: kernels.Hammerstein(kernels.MLP(LINEAR), torch.tanh),
    r"g gave torch.Size\(\[\]\)": lambda: fh.kernel_integral(
        kernels.Hammerstein(GAUSSIAN, torch.sum), U, GRID
    ),
    "activation is 'relu'.*wire": lambda: kernels.Ridge(1, 1, 1, activation="relu"),
    "out_channels is 3.*heads=2": lambda: kernels.Attention(3, heads=2),
    "u has 3 channels.*in_channels=4": lambda: fh.kernel_integral(kernels.Attention(4), U, GRID),
    "domain is None, but this module": lambda: fh.nn.KernelIntegral(GAUSSIAN)(U),
    "rule is 'simpsons'.*simpson": lambda: fh.Grid(5, rule="simpsons"),
    "4 nodes.*'simpson'.*Use 5": lambda: fh.Grid((5, 4), rule="simpson"),
    "7 nodes.*'boole'.*Use 9": lambda: fh.Grid(7, rule="boole"),
    "1 nodes.*'trapezoid'.*Use 2": lambda: fh.Grid(1, rule="trapezoid"),
    "at most 16384": lambda: fh.Grid(10**6, rule="gauss"),
    "at most 2..32 nodes": lambda: fh.Grid([10**4] * 3, rule="left"),
    "shape is 0": lambda: fh.Grid((3, 0), rule="left"),
    "shape is empty": lambda: fh.Grid((), rule="left"),
    r"bounds is \(1, 0\).*low < high": lambda: fh.Grid(3, rule="left", bounds=(1, 0)),
    "bounds is.*each of the 2 axes": lambda: fh.Grid((3, 3), rule="left", bounds=[(0, 1)] * 3),
    r"points has shape \(6,\).*None": lambda: fh.Points(W, W),
    r"weights has shape \(5,\)": lambda: fh.Points(X, W[:5]),
    "weights contains -1": lambda: fh.Points(X, -W),
    "points contains.*nan": lambda: fh.Points(X * math.nan, W),
    "outside bounds": lambda: fh.Points(X + 1, W, (0, 1)),
    "cover nothing": lambda: fh.Points.from_samples(0 * X),
    "indices from 0 to 6.*6 vertices": lambda: fh.Points.from_mesh(X, torch.tensor([[0, 1, 6]])),
    "Name the type.*'quad'": lambda: fh.Points.from_mesh(X, torch.tensor([[0, 1, 2, 3]])),
    "tolerance is 0": lambda: fh.quadrature_nodes(0, 1, rule="left"),
    "more than 16384 nodes": lambda: fh.quadrature_nodes(1e-9, 1, rule="gauss"),
    "channels-last": lambda: fh.integrate(U.movedim(1, -1), GRID),
    "batch or channel axis": lambda: fh.norm(U[0], GRID),
    "batch of 2 but the domain has 3 meshes": lambda: fh.integrate(
        torch.zeros(2, 1, 6), fh.Points(X.expand(3, 6, 2), W)
    ),
    "u is on meta but the domain is on cpu": lambda: fh.integrate(
        torch.zeros(2, 1, 6, device="meta"), fh.Points(X, W)
    ),
    "query has 1 dimensions": lambda: fh.resample(U, GRID, fh.Grid(3, rule="left")),
    "norm is 0.5": lambda: fh.norm(U, GRID, 0.5),
    "alpha is 2": lambda: fh.Holder(0, 2),
    "order 4 needs more": lambda: fh.norm(U, fh.Grid((4, 5), rule="gauss"), fh.Sobolev(4)),
    "modes is 0": lambda: Cosine(0),
    "at most 4 axes": lambda: Fourier([2] * 5),
    "wavelet is 'bior2.2'": lambda: Wavelet(4, "bior2.2"),
    "one mode count per axis, or pass": lambda: fh.analyze(U, Fourier(4)),
    "domain has 2 dimensions": lambda: fh.analyze(U, Fourier(4), GRID),
    "Legendre has no grid": lambda: fh.analyze(U, Legendre((2, 2))),
    "bounds=None": lambda: fh.analyze(torch.zeros(1, 1, 6), BASIS, fh.Points(X, W)),
    r"coefficients has shape.*\(3, 3\)": lambda: fh.synthesize(U, BASIS, GRID),
    "at most 2..28 in their product": lambda: fh.analyze(
        torch.zeros(1, 1, 1 << 16), Legendre(1 << 16), fh.Grid(1 << 16, rule="midpoint")
    ),
    r"must map \(..., d\) to \(..., 3\)": lambda: fh.analyze(U, Custom(3, torch.sin), GRID),
    "no values yet": lambda: fh.analyze(U, Custom(3), GRID),
    "spans 1 independent": lambda: Custom.from_data(U + 1, GRID, 2),
    "coupling is 'full'": lambda: FiniteRank(1, 1, BASIS, "full"),
    "needs a Fourier basis": lambda: FiniteRank(1, 1, Cosine(3), "convolution"),
    "rank is 3": lambda: FiniteRank(1, 1, BASIS, rank=3),
    "limit is 2..31": lambda: FiniteRank(64, 64, Fourier((64, 64)), "dense"),
    "in_channels=2": lambda: FiniteRank(2, 2, BASIS)(U),
    "u is on meta but the layer": lambda: FiniteRank(3, 2, BASIS)(U.to("meta")),
    "activation is 'swish'": lambda: OperatorLayer(FiniteRank(1, 1, BASIS), activation="swish"),
    "dimension is None": lambda: NeuralOperator(1, 1, 2, Custom(3, torch.sin)),
    "n_modes has 1 axes": lambda: fh.interop.SpectralConv(3, 3, 4)(U),
    "path is 'fast'": lambda: fh.force_path("fast").__enter__(),
}
TYPE_ERRORS = {
    "kernel is a Linear.*fh.kernels.MLP": lambda: fh.kernel_integral(LINEAR, U, GRID),
    "k is 1.*function": lambda: kernels.Linear(1),
    "radius must be a number, not '1'": lambda: fh.kernel_integral(GAUSSIAN, U, GRID, radius="1"),
    "neighbors is a dict": lambda: fh.kernel_integral(GAUSSIAN, U, GRID, neighbors={}),
    "float64 but the kernel's parameters": lambda: fh.kernel_integral(
        kernels.MLP(LINEAR), U.double(), GRID
    ),
    "must be an integer, not 2.5": lambda: fh.Grid(2.5, rule="left"),
    "u must be a torch.Tensor, not ndarray": lambda: fh.analyze(U.numpy(), BASIS),
    r"torch.bool.*\.float\(\)": lambda: fh.analyze(U.bool(), BASIS),
    "real and imaginary": lambda: fh.analyze(U.cfloat(), BASIS),
    "domain is a tuple": lambda: fh.integrate(U, (4, 5)),
    "basis is 16": lambda: NeuralOperator(1, 1, 4, 16),
    "torch.float64 but the layer's parameters are torch.float32": lambda: NeuralOperator(
        3, 1, 4, BASIS
    )(U.double()),
    "cells is torch.float32": lambda: fh.Points.from_mesh(X, X),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_bad_input(message):
    kind, call = (
        (ValueError, VALUE_ERRORS[message])
        if message in VALUE_ERRORS
        else (TypeError, TYPE_ERRORS[message])
    )
    with fh.record_paths() as taken, pytest.raises(kind, match=message):
        call()
    assert not taken


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.Linear(lambda x, y: x - y), r"gave shape \(1, 20, 20, 2\).*1 or 3 features"),
        (kernels.Urysohn(lambda x, y, u_y: u_y.transpose(0, 2)), r"gave shape \(20, 1, 2, 3\)"),
        (kernels.Linear(lambda x, y: (x - y).sum(-1)[0]), r"gave shape.*20, 20"),
        (kernels.Ridge(torch.ones(2), torch.ones(4), 0), "one number of terms"),
    ],
)
def test_a_kernel_that_gives_the_wrong_shape(kernel, message):
    with pytest.raises(ValueError, match=message):
        fh.kernel_integral(kernel, U, GRID)


def test_points_that_have_become_nan_since_their_domain_was_built():
    domain = fh.Points(X.clone(), W)
    domain.points[2] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        fh.find_neighbors(domain, 0.1)
    assert fh.kernel_integral(GAUSSIAN, torch.ones(1, 1, 6), domain).isnan().all()
