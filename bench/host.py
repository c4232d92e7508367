"""The cases for the time that a call takes on the host, which bounds every eager run on a GPU."""

import dataclasses

import torch

from .case import Case, Cases, Options, both_ways
from .spectral import FiniteRankProblem, Shape, operator_case

_TINY = Shape(1, 4, (16, 16), (4, 4))


def _steady(case: Case) -> Case:
    return dataclasses.replace(case, traffic=0, threads=1, least_seconds=0.1)


def host(options: Options) -> Cases:
    """Tiny tensors on one thread, forward and backward"""

    def finite_rank() -> Case:
        problem = FiniteRankProblem(_TINY, options)
        return _steady(problem.case([problem.matmul(), *problem.spectral_convs(1.5)]))

    def neural_operator() -> Case:
        u = torch.randn(_TINY.batch, 1, *_TINY.grid, device=options.device, requires_grad=True)
        grad = torch.rand_like(u)  # of one sign, or the few biases would get sums that cancel
        return _steady(
            operator_case(_TINY, u, lambda m: both_ways([u, *m.parameters()], grad), 3, options)
        )

    yield f"FiniteRank, {_TINY}", finite_rank
    yield f"NeuralOperator, {_TINY}", neural_operator


GROUPS = {"host": host}
