"""One list of all models, for the properties that each of them must have.

Every model takes two channels, and those in `MODELS` take them on the unit interval.
"""

import torch
from torch import nn

import fredholm as fh
from invertible_cases import LAYERS, network, operator

GRID, FINER = fh.Grid(12, rule="midpoint"), fh.Grid(20, rule="midpoint")
COSINE, SMALL = fh.bases.Cosine(3), {"hidden_channels": 4, "rank": 3, "out_rank": 3}
_NODES = fh.Grid(12, rule="gauss")
MESH = fh.Points(_NODES.points, _NODES.weights, bounds=(0, 1))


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


def expanding_spectral():
    made = fh.nn.OperatorLayer(fh.nn.FiniteRank(2, 2, COSINE), activation=nn.LeakyReLU(0.5))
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


class Likelihood(nn.Module):
    def __init__(self):
        super().__init__()
        kernel = fh.kernels.Matern(nn.Parameter(torch.tensor(0.3)), 1.5)
        self.process = fh.nn.GaussianProcess(kernel, torch.tensor(0.5), torch.rand(2))

    def forward(self, u, domain):
        return self.process.log_prob(u, domain)


class Conditioned(nn.Module):
    """On the means of u's channels."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, u, domain):
        return self.model(u, domain, condition=fh.integrate(u, domain))


def on_shared_basis(basis):
    return fh.nn.NeuralOperator(2, 1, 3, basis, 2, dimension=1)


# A constructor, or that and what makes the model from samples.
MODELS = {
    **{
        f"finite_rank_{coupling}": lambda c=coupling: fh.nn.FiniteRank(2, 3, fh.bases.Fourier(4), c)
        for coupling in ("convolution", "diagonal", "dense", "low_rank")
    },
    "custom_basis": (
        lambda: fh.nn.FiniteRank(2, 2, fh.bases.Custom(3)),
        lambda u: fh.nn.FiniteRank(2, 2, fh.bases.Custom.from_data(u, GRID, 3)),
    ),
    "shared_basis": (
        lambda: on_shared_basis(fh.bases.Custom(3)),
        lambda u: on_shared_basis(fh.bases.Custom.from_data(u, MESH, 3)),
    ),
    "neural_operator": lambda: fh.nn.NeuralOperator(2, 1, 3, fh.bases.Wavelet(4), 2),
    "fields": lambda: fh.nn.OperatorLayer(
        fh.nn.FiniteRank(2, 2, COSINE), weight=network(1, 4), bias=network(1, 2)
    ),
    "mlp_kernel": layer(lambda: fh.kernels.MLP(network(6, 4), output="matrix"), radius=0.31),
    "attention": layer(lambda: fh.kernels.Attention(2)),
    "abel": layer(
        lambda: fh.kernels.Abel(fh.kernels.Wendland(2.0), nn.Parameter(torch.tensor(0.4))),
        causal=True,
    ),
    "equation": equation,
    "slice_attention": lambda: fh.nn.OperatorLayer(fh.nn.SliceAttention(2, slices=3, heads=1)),
    "mesh_transformer": lambda: fh.nn.MeshTransformer(
        2, 1, 6, dimension=1, n_layers=2, slices=3, heads=2
    ),
    "mixture": with_centers(
        fh.nn.Mixture, [expert], lambda u: (expert, u), MESH, center_kind="trainable"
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
    "spectral_atlas": (
        lambda: fh.nn.InverseAtlas(expanding_spectral()),
        lambda u: fh.nn.InverseAtlas.from_data(expanding_spectral(), u, GRID, 2),
    ),
    "flow": (
        lambda: fh.nn.Flow(COSINE, 2, 4, hidden_features=3),
        lambda u: fh.nn.Flow.from_data(u, GRID, COSINE, 4, hidden_features=3),
    ),
    "decoded_flow": lambda: fh.nn.Flow(
        COSINE, 2, 1, hidden_features=3, decoder=LAYERS["diagonal"]()
    ),
    "spectral_conv": lambda: fh.interop.SpectralConv(2, 2, (4,)),
    "every_option": lambda: Conditioned(
        fh.nn.NeuralOperator(
            2,
            1,
            3,
            fh.bases.Fourier(4),
            2,
            condition_features=2,
            padding=0.25,
            normalize=True,
            residual=True,
            channel_mlp=True,
        )
    ),
    "conditioned_transformer": lambda: Conditioned(
        fh.nn.MeshTransformer(
            2, 1, 6, dimension=1, n_layers=1, slices=3, heads=2, condition_features=2
        )
    ),
    "conditioned_flow": lambda: Conditioned(
        fh.nn.Flow(fh.bases.Cosine(3), 2, 2, hidden_features=3, condition_features=2)
    ),
    "latent_grid": lambda: fh.nn.LatentOperator(2, 1, 4, fh.Grid(6, rule="midpoint"), n_layers=1),
    "latent_points": lambda: fh.nn.LatentOperator(2, 1, 4, MESH, n_layers=1),
    "process": Likelihood,
}


SPHERE, CHANNEL = fh.Sphere((4, 8), rule="gauss"), fh.Grid((6, 5), rule=("left", "gauss"))
SURFACE = fh.Points(SPHERE.points, SPHERE.weights, normals=SPHERE.points)
MIXED = fh.bases.Product(fh.bases.Fourier(2), fh.bases.Legendre(3))


def stored_on(domain):
    """Its checkpoint holds the domain."""
    return (
        domain,
        lambda: fh.nn.FiniteRank(2, 2, fh.bases.Custom(3)),
        lambda u: fh.nn.FiniteRank(2, 2, fh.bases.Custom.from_data(u, domain, 3)),
    )


# For the checkpoints alone: a domain, and then as in `MODELS`.
ELSEWHERE = {
    "on_sphere": (SPHERE, lambda: fh.nn.NeuralOperator(2, 1, 3, fh.bases.Harmonics(3), 2)),
    "bijective_on_sphere": (SPHERE, lambda: fh.nn.BijectiveFiniteRank(2, fh.bases.Harmonics(3))),
    "on_channel": (CHANNEL, lambda: fh.nn.NeuralOperator(2, 1, 3, MIXED, 2)),
    "stored_on_sphere": stored_on(SPHERE),
    "stored_on_channel": stored_on(CHANNEL),
    "stored_on_surface": stored_on(SURFACE),
}


def _entry(name):
    """The domain of its samples, its constructor, and any maker from samples."""
    if name in ELSEWHERE:
        return ELSEWHERE[name]
    return (GRID, *MODELS[name]) if isinstance(MODELS[name], tuple) else (GRID, MODELS[name])


def constructed(name):
    """As one would build it to load a checkpoint."""
    return _entry(name)[1]()


def inputs(count=3, domain=FINER):
    return fh.synthesize(torch.randn(count, 2, 3), COSINE, domain)


def trained(name):
    """Ready for use. Many parameters start at 0, where they would hide the others."""
    domain, construct, *from_samples = _entry(name)
    if from_samples:
        u = inputs(20, GRID) if domain is GRID else torch.randn(20, 2, *domain.shape)
    model = from_samples[0](u) if from_samples else construct()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * (torch.rand_like(parameter) - 0.5)
    return model


def call(model, u, domain=FINER):
    if isinstance(model, fh.interop.SpectralConv):
        return model(u)
    if isinstance(model, fh.nn.Flow):  # the stored outputs are relative where they can be
        return model(u, domain, project=True, relative=model.decoder is None)
    return model(u, domain)


def results(model, u, domain=FINER):
    """All that the model computes from u: its output, and its inverse and determinant if any."""
    found = {"forward": call(model, u, domain)}
    if hasattr(model, "inverse"):
        found["inverse"] = model.inverse(found["forward"], domain)
        if model._is_square:
            found["log_jacobian"] = model.log_jacobian(u, domain)
    if isinstance(model, fh.nn.Flow):
        found["sample"] = model.sample(len(u), domain, generator=torch.Generator().manual_seed(0))
    return found


def with_gradients(model, u, domain=FINER):
    """`results`, and the gradients of their squares in u and in all parameters."""
    u = u.detach().requires_grad_()
    found = results(model, u, domain)
    return found | gradients(sum(t.square().sum() for t in found.values()), model, u)


def gradients(loss, model, u):
    grad_u, *others = torch.autograd.grad(loss, [u, *model.parameters()], materialize_grads=True)
    return {"grad_u": grad_u, "grads": torch.cat([u.new_zeros(0), *[g.flatten() for g in others]])}


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key].shape == value.shape, key
        error, size = (found[key] - value).norm().item(), value.norm().item()
        assert error <= tolerance * size + 1e-6, f"{key} is off by {error:.2g} of {size:.2g}"
