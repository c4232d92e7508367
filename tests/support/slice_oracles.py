"""Slice attention and its transformer, straight from their formulas."""

import torch
from torch.nn import functional


def shares(keys, matrix):
    return (torch.einsum("hgd,bhdn->bhgn", matrix[..., :-1], keys) + matrix[..., -1:]).softmax(2)


def pool(keys, matrix, values, weights):
    weighted = shares(keys, matrix) * weights[:, None, None]
    return torch.cat([weighted @ values.mT, weighted.sum(3, keepdim=True)], 3)


def spread(keys, matrix, tokens):
    return tokens.mT @ shares(keys, matrix)


def normalised(u):
    return (u - u.mean(1, keepdim=True)) / (u.var(1, correction=0, keepdim=True) + 1e-5).sqrt()


def attention(p, u, weights, at_query=None):
    """For (batch, channels, points) and (1 or batch, points)."""

    def by_head(v, weight, bias):
        return functional.linear(v.mT, weight, bias).unflatten(2, (p.heads, -1))

    def shares_of(v):
        logits = functional.linear(
            by_head(v, p.key_weight, p.key_bias), p.slice_weight, p.slice_bias
        )
        return (logits / p.log_temperature.exp()[:, None]).softmax(3)

    weighted = shares_of(u) * weights[:, :, None, None]
    sums = torch.einsum("bnhg,bnhd->bhgd", weighted, by_head(u, p.value_weight, p.value_bias))
    masses = (weighted.sum(1) + 1e-7 * weights.sum(1)[:, None, None])[..., None]
    means = (sums - p.value_bias.view(p.heads, 1, -1) * weighted.sum(1)[..., None]) / masses
    tokens = functional.linear(means + p.value_bias.view(p.heads, 1, -1), p.token_weight)
    queries, keys, values = tokens.chunk(3, 3)
    tokens = (queries @ keys.mT / keys.shape[3] ** 0.5).softmax(3) @ values
    heads = torch.einsum("bnhg,bhgd->bnhd", shares_of(u if at_query is None else at_query), tokens)
    return functional.linear(heads.flatten(2), p.out_weight, p.out_bias).mT


def block(weights, u, matrix, maps, biases, token_weight):
    heads = len(matrix)
    keys, values = ((m @ normalised(u)).unflatten(1, (heads, -1)) for m in maps[:2])
    sums = pool(keys, matrix, values, weights.to(u))
    means = sums[..., :-1] / (sums[..., -1:] + 1e-7 * sums[..., -1:].sum(2, keepdim=True))
    q, k, v = functional.linear(means + biases[0].view(heads, 1, -1), token_weight).chunk(3, 3)
    tokens = (q @ k.mT / q.shape[3] ** 0.5).softmax(3) @ v
    u = u + maps[2] @ spread(keys, matrix, tokens).flatten(1, 2) + biases[1, :, None]
    hidden = functional.gelu(maps[3] @ normalised(u) + biases[2, :, None])
    return u + maps[4] @ hidden + biases[3, :, None]


def transformer(model, u, points, weights):
    def network(p, v):
        return p.second(functional.gelu(p.first(v.mT))).mT

    v = network(model.lifting, torch.cat([u, points.mT.expand(len(u), -1, -1)], 1))
    for block in model.layers:
        v = v + attention(block.attention, normalised(v), torch.atleast_2d(weights))
        v = v + network(block.network, normalised(v))
    return network(model.projection, normalised(v))
