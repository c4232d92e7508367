"""A corrected sum in which some queries lie close to a source, but not on it."""

import torch
from torch import Tensor

from .base import Course, Plan, Shortcut


class ClosePlan(Shortcut):
    """Only the exact plan can leave such a pair out, so it takes those queries, and no others."""

    def __init__(self, exact: Plan, others: Plan, rows: Tensor, other_rows: Tensor) -> None:
        super().__init__(exact)
        self._plans, self.usual = (exact.restricted(rows[None], slice(None)), others), others.usual
        self._order, self.why_exact = torch.cat([rows, other_rows]).argsort(), others.why_exact

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        return self._plans[1].course(u, u_query)

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        parts = [plan.after_g(values, u_query) for plan in self._plans]
        return torch.cat(parts, 2).index_select(2, self._order)
