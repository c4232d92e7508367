"""Equal rows of a table, and the connected parts of a graph."""

import torch
from torch import Tensor

_MIXER = 6364136223846793005  # its products wrap around


def first_equal(rows: Tensor) -> Tensor:
    """For each row of (count, any) int64, the number of the first one that is equal to it."""
    keys = torch.zeros_like(rows[:, 0])
    for column in rows.unbind(1):
        keys = (keys + column) * _MIXER
        keys = (keys ^ (keys >> 29)) * _MIXER
    keys, order = keys.sort(stable=True)
    places = torch.arange(len(rows), device=rows.device)
    starts = torch.where(keys != keys.roll(1), places, 0).cummax(0).values
    firsts = torch.empty_like(order).scatter(0, order, order[starts])
    return torch.where((rows[firsts] == rows).all(1), firsts, places)


def components(count: int, first: Tensor, second: Tensor) -> Tensor:
    """For each node, the least one that those edges join to it."""
    labels = torch.arange(count, device=first.device)
    while len(first) > 0:
        low, high = first.minimum(second), first.maximum(second)
        labels.scatter_reduce_(0, high, low, "amin")
        while not torch.equal(shorter := labels[labels], labels):
            labels = shorter
        first, second = labels[low], labels[high]
        is_open = first != second
        first, second = first[is_open], second[is_open]
    return labels
