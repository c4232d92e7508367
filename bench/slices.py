"""The cases for the learned partition of unity."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import fredholm as fh

from .case import Baseline, Case, Cases, Loop, Options, training_step


def _network(module: nn.Module, x: Tensor) -> Tensor:
    return module.second(functional.gelu(module.first(x)))  # type: ignore[operator]


def _normalised(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _attention(p: fh.nn.SliceAttention, x: Tensor, weights: Tensor) -> Tensor:
    def by_head(weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, weight, bias).unflatten(2, (p.heads, -1)).transpose(1, 2)

    keys = by_head(p.key_weight, p.key_bias) / p.log_temperature.exp()[:, None, None]
    bias = p.slice_bias / p.log_temperature.exp()[:, None, None]
    shares = (keys @ p.slice_weight.T + bias).softmax(3)
    values = by_head(p.value_weight, p.value_bias)
    sums = shares.mT @ (functional.pad(values, (0, 1), value=1) * weights[:, None])
    tokens = sums[..., :-1] / (sums[..., -1:] + 1e-7 * weights.sum())
    queries, keys, values = (tokens @ p.token_weight.T).chunk(3, 3)
    tokens = functional.scaled_dot_product_attention(queries, keys, values)
    return functional.linear((shares @ tokens).transpose(1, 2).flatten(2), p.out_weight, p.out_bias)


def plain_block(block: nn.Module, x: Tensor, weights: Tensor) -> Tensor:
    """On (batch, points, channels), as is usual. The temperature and the weights meet the narrow
    tensors, so the shares take as few passes as they can.
    """
    x = x + _attention(block.attention, _normalised(x), weights)  # type: ignore[arg-type]
    return x + _network(block.network, _normalised(x))  # type: ignore[arg-type]


def plain_model(
    model: fh.nn.MeshTransformer, u: Tensor, mesh: fh.Points, block: Callable[..., Tensor]
) -> Tensor:
    x = _network(model.lifting, torch.cat([u.mT, mesh.points.expand(len(u), -1, -1)], 2))
    for own in model.layers:
        x = block(own, x, mesh.weights)
    return _network(model.projection, _normalised(x)).mT


def _training(count: int, options: Options, *, has_baseline: bool) -> Case:
    width, layers, slices = options.sized(quick=(16, 2, 4), cpu=(128, 8, 64), gpu=(128, 8, 64))
    model = fh.nn.MeshTransformer(1, 1, width, dimension=3, n_layers=layers, slices=slices)
    model.to(options.device)
    mesh = fh.Points(torch.rand(count, 3), (0.5 + torch.rand(count)) / count).to(options.device)
    u, target = torch.randn(2, 1, 1, count, device=options.device)
    plain = Baseline(
        "plain torch",
        Loop(partial(plain_model, model, u, mesh), plain_block),
    )
    others = [plain] if has_baseline else []
    # Forward has five products over the channels and three over the slices.
    operations = 3 * count * layers * width * (5 * width + 3 * slices)
    return Case(partial(model, u, mesh), training_step(model, target), others, operations)


def slices(options: Options) -> Cases:
    """A training step of MeshTransformer, with 8 blocks, 128 channels, 64 slices and 8 heads"""
    some, many = options.sized(quick=(100, 300), cpu=(10**5, 10**6), gpu=(10**5, 10**6))
    yield f"{some} points", partial(_training, some, options, has_baseline=True)
    yield f"{many} points", partial(_training, many, options, has_baseline=False)


GROUPS = {"slices": slices}
