"""Checkpoints of every model, which each later version must load to the same outputs.

Never rewrite a file in checkpoints/. For new models, add one:

    PYTHONPATH=tests/support python tests/package/test_checkpoints.py NAME
"""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import LAYERS, network, operator, scattered

FOLDER = Path(__file__).parents[1] / "checkpoints"
GRID, FINER = fh.Grid(12, rule="midpoint"), fh.Grid(20, rule="midpoint")
COSINE, SMALL = fh.bases.Cosine(3), {"hidden_channels": 4, "rank": 3, "out_rank": 3}


def layer(kernel, **options):
    return lambda: fh.nn.OperatorLayer(fh.nn.KernelIntegral(kernel(), 2, **options))


def equation():
    kernel = fh.kernels.Gaussian(nn.Parameter(torch.tensor(0.1)))
    return fh.nn.IntegralEquation(fh.kernels.Hammerstein(kernel, network(2, 2, 3)))


def expanding():
    made = layer(lambda: fh.kernels.Cauchy(torch.tensor(0.3)))()
    made.activation = "identity"
    nn.init.eye_(made.weight)
    return made


def square(u, domain):
    return u * fh.integrate(u, domain)[..., None]


def with_centers(kind, arguments, first, domain=GRID, **options):
    """The plain constructor, and `from_data`, which takes `first(u)` before the domain."""
    return (
        lambda: kind(*arguments, **options),
        lambda u: kind.from_data(*first(u), domain, count=3, **options),
    )


def pairs(u):
    return u, u.sin()


def expert():
    return operator(2, 1)


# A constructor, or that and what makes the saved model from samples.
MODELS = {
    **{
        f"finite_rank_{coupling}": lambda c=coupling: fh.nn.FiniteRank(2, 3, fh.bases.Fourier(4), c)
        for coupling in ("convolution", "diagonal", "dense", "low_rank")
    },
    "custom_basis": (
        lambda: fh.nn.FiniteRank(2, 2, fh.bases.Custom(3)),
        lambda u: fh.nn.FiniteRank(2, 2, fh.bases.Custom.from_data(u, GRID, 3)),
    ),
    "neural_operator": lambda: fh.nn.NeuralOperator(2, 1, 3, fh.bases.Wavelet(4), 2),
    "mlp_kernel": layer(lambda: fh.kernels.MLP(network(6, 4), output="matrix"), radius=0.31),
    "attention": layer(lambda: fh.kernels.Attention(2)),
    "abel": layer(
        lambda: fh.kernels.Abel(fh.kernels.Wendland(2.0), nn.Parameter(torch.tensor(0.4))),
        causal=True,
    ),
    "equation": equation,
    "mixture": with_centers(
        fh.nn.Mixture, [expert], lambda u: (expert, u), scattered(12), center_kind="trainable"
    ),
    "transformer": with_centers(fh.nn.GeneralizedTransformer, [2, 2], pairs, hidden_channels=4),
    "deep_sets": with_centers(
        fh.nn.GeneralizedTransformer, [2, 2], pairs, expert="deep_sets", hidden_channels=4
    ),
    "leray_schauder": with_centers(
        fh.nn.LeraySchauderOperator, [2, 2], pairs, center_kind="network", **SMALL
    ),
    "leray_schauder_transformer": with_centers(
        fh.nn.LeraySchauderOperator, [2, 2], pairs, network="transformer", **SMALL
    ),
    "gavurin": with_centers(fh.nn.GavurinOperator, [2, 2], pairs, norm=fh.Sobolev(1), **SMALL),
    "taylor": (
        lambda: fh.nn.TaylorPatches(outside="widen"),
        lambda u: fh.nn.TaylorPatches.from_data(square, u, GRID, count=2, rank=3, outside="widen"),
    ),
    **{f"invertible_{name}": make for name, make in LAYERS.items()},
    "injectivized": lambda: fh.nn.Injectivized(
        operator(2, 2), COSINE, fh.bases.Cosine(8), method="projection"
    ),
    "atlas": (
        lambda: fh.nn.InverseAtlas(expanding()),
        lambda u: fh.nn.InverseAtlas.from_data(expanding(), u, GRID, 2),
    ),
    "flow": (
        lambda: fh.nn.Flow(COSINE, 2, 4, hidden_features=3),
        lambda u: fh.nn.Flow.from_data(u, GRID, COSINE, 4, hidden_features=3),
    ),
    "spectral_conv": lambda: fh.interop.SpectralConv(2, 2, (4,)),
}
SAVED = {
    f"{path.stem}-{name}": (name, entry)
    for path in sorted(FOLDER.glob("*.pt"))
    for name, entry in torch.load(path, weights_only=True).items()
}


def constructed(name):
    return (MODELS[name][0] if isinstance(MODELS[name], tuple) else MODELS[name])()


def run(name, model, u):
    if name == "spectral_conv":
        return model(u)
    return model.inverse(u, FINER) if name == "atlas" else model(u, FINER)


@pytest.mark.parametrize("key", SAVED)
def test_a_checkpoint_gives_its_outputs(key, where):
    name, entry = SAVED[key]
    model = constructed(name)
    model.load_state_dict(entry["state"])
    out = run(name, model.to(where), entry["input"].to(where)).cpu()
    assert (out - entry["output"]).norm() < 1e-4 * entry["output"].norm()


def test_every_model_has_a_checkpoint():
    assert {name for name, _ in SAVED.values()} == MODELS.keys()
    kinds = {type(part) for name in MODELS for part in constructed(name).modules()}
    assert {kind for _, kind in inspect.getmembers(fh.nn, inspect.isclass)} <= kinds


if __name__ == "__main__":
    entries = {}
    for name in sorted(MODELS.keys() - {name for name, _ in SAVED.values()}):
        torch.manual_seed(1)
        samples, u = (
            fh.synthesize(torch.randn(n, 2, 3), COSINE, g) for n, g in ((20, GRID), (2, FINER))
        )
        model = MODELS[name][1](samples) if isinstance(MODELS[name], tuple) else MODELS[name]()
        with torch.no_grad():
            for parameter in model.parameters():  # many start at 0, and would hide the others
                parameter += 0.1 * (torch.rand_like(parameter) - 0.5)
            entries[name] = {"state": model.state_dict(), "input": u, "output": run(name, model, u)}
    with (FOLDER / f"{sys.argv[1]}.pt").open("xb") as file:
        torch.save(entries, file)
