"""Layers and models, called as (u, domain=None, query=None)."""

from .finite_rank import FiniteRank
from .kernel_integral import KernelIntegral
from .neural_operator import NeuralOperator
from .operator_layer import OperatorLayer

__all__ = ["FiniteRank", "KernelIntegral", "NeuralOperator", "OperatorLayer"]
