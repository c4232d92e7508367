"""Each kind of kernel takes its plan, and nothing outside `kernels` asks for its class."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm.kernels.radial import Radial
from integral_oracles import PAIRS, check_integral
from kernel_cases import ALL_KERNELS, build


class InverseMultiquadric(Radial):
    """A new radial kernel, by the recipe in docs/extending.md."""

    def _value(self, s):
        return (1 + s).rsqrt()


@pytest.mark.parametrize("options", PAIRS)
def test_a_radial_kernel_is_one_class(options, device):
    def integrand(scale):
        return lambda x, y, _, u: u / (1 + ((x - y) / scale).square().sum(-1, keepdim=True)).sqrt()

    lengths = [torch.tensor([0.3, 0.5])]
    taken = check_integral(
        InverseMultiquadric, integrand, lengths, torch.float64, device, **options
    )
    assert taken == {"formula", "native"}


def test_the_new_kernel_serves_equations_and_certificates():
    kernel, grid = InverseMultiquadric(nn.Parameter(torch.tensor(0.05))), fh.Grid(30, rule="gauss")
    f = torch.randn(2, 1, 30)
    u = fh.solve(kernel, f, grid).value
    torch.testing.assert_close(u, f + fh.kernel_integral(kernel, u, grid), atol=1e-4, rtol=0)
    assert torch.autograd.grad(u.square().sum(), kernel.lengthscale)[0] != 0
    layer = fh.nn.Contractive(kernel)
    assert layer.certify(grid).verdict == "bijective"
    torch.testing.assert_close(layer.inverse(layer(f, grid), grid), f, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ALL_KERNELS)
def test_forcing_the_formula_changes_no_value(name):
    (kernel, options), grid, u = build(name), fh.Grid(12, rule="gauss"), torch.randn(3, 2, 12)
    with fh.force_path("formula"), fh.record_paths() as taken:
        found = fh.kernel_integral(kernel, u, grid, **options)
    expected = "tiled" if "abel" in name else "attention" if name == "attention" else "formula"
    assert taken[0] == ("kernel_integral", expected)
    with fh.force_path("reference"):
        torch.testing.assert_close(found, fh.kernel_integral(kernel, u, grid, **options))


def test_only_kernels_know_their_classes():
    classes = "|".join(
        [*set(fh.kernels.__all__) - {"Kernel"}, "Radial", "Scaled", "Sum", "Product"]
    )
    asks = re.compile(rf"(isinstance|is_exactly|_is)\([^()]*(?<!nn\.)\b({classes})\b")
    root = Path(fh.kernels.__file__).resolve().parents[1]
    files = [path for path in root.rglob("*.py") if path.parent.name != "kernels"]
    assert len(files) > 100 and [path.name for path in files if asks.search(path.read_text())] == []
