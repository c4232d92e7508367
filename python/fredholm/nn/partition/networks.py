"""Networks between vectors of coordinates."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count
from ..._common.module import Module

_GROUP = 4  # coordinates per token


def perceptron(*sizes: int) -> nn.Sequential:
    """Linear layers with GELU between them."""
    layers = [m for pair in itertools.pairwise(sizes) for m in (nn.GELU(), nn.Linear(*pair))]
    for layer in layers[1::2]:
        nn.init.kaiming_uniform_(layer.weight)  # type: ignore[arg-type]
    return nn.Sequential(*layers[1:])


def first_layer(size: int, width: int) -> nn.Linear:
    """Coordinates fall off quickly, so their length is about 2 however many there are."""
    layer = nn.Linear(size, width)
    nn.init.normal_(layer.weight, std=0.8)
    nn.init.uniform_(layer.bias, -1, 1)
    return layer


def silent(size: int, out_size: int) -> nn.Linear:
    """A last layer that starts at 0, since most coordinates of the output are tiny."""
    layer = nn.Linear(size, out_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Perceptron(nn.Module):
    """A multilayer perceptron beside a linear map."""

    def __init__(self, size: int, out_size: int, width: int, n_layers: int) -> None:
        super().__init__()
        self.hidden = perceptron(size, *[width] * n_layers).append(nn.GELU())
        self.hidden[0] = first_layer(size, width)
        self.last = silent(size + width, out_size)

    def forward(self, z: Tensor) -> Tensor:
        return self.last(torch.cat([z, self.hidden(z)], 1))


class Transformer(Module):
    """A transformer on tokens of a few coordinates each. They are ordered, so each token has its
    own embedding and position.
    """

    def __init__(self, size: int, out_size: int, width: int, n_layers: int, heads: int) -> None:
        super().__init__()
        tokens = -(-size // _GROUP)
        self.embeddings = nn.Parameter(torch.randn(tokens, _GROUP, width) / _GROUP**0.5)
        self.positions = nn.Parameter(torch.randn(tokens, width))
        self.layers = nn.Sequential(
            *[
                nn.TransformerEncoderLayer(
                    width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(n_layers)
            ]
        )
        self.last = silent(tokens * width, out_size)
        self._heads = heads

    def _meaning(self) -> dict[str, Any]:
        return {"heads": self._heads}

    def forward(self, z: Tensor) -> Tensor:
        groups = nn.functional.pad(z, (0, -z.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
        tokens = torch.einsum("btg,tgw->btw", groups, self.embeddings) + self.positions
        return self.last(self.layers(tokens).flatten(1) / len(self.positions))


def check_heads(heads: int, width: int) -> int:
    if width % check_count("heads", heads) != 0:
        raise ValueError(f"hidden_channels is {width}, but it must be a multiple of heads={heads}.")
    return heads
