"""What an autograd graph depends on."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def leaves_beside(out: Tensor, inputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """The leaves that the gradient of `out` reaches on a path through none of the inputs."""
    seen = {torch.autograd.graph.get_gradient_edge(t).node for t in inputs}
    nodes: list[Any] = [out.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if hasattr(node, "variable"):
                yield node.variable
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
