"""Layers and models, called as (u, domain=None, query=None)."""

from .finite_rank import FiniteRank
from .gaussian import GaussianProcess, Posterior
from .integral_equation import IntegralEquation
from .invertible import (
    BijectiveFiniteRank,
    Chain,
    Contractive,
    Coupling,
    Flow,
    InjectiveReLU,
    Injectivized,
    InverseAtlas,
    Lifting,
    Volterra,
)
from .kernel_integral import KernelIntegral
from .latent_operator import LatentOperator
from .mesh_transformer import MeshTransformer
from .neural_operator import NeuralOperator
from .operator_layer import OperatorLayer
from .partition import (
    GavurinOperator,
    GeneralizedTransformer,
    LeraySchauderOperator,
    Mixture,
    TaylorPatches,
)
from .slice_attention import SliceAttention

__all__ = [
    "BijectiveFiniteRank",
    "Chain",
    "Contractive",
    "Coupling",
    "FiniteRank",
    "Flow",
    "GaussianProcess",
    "GavurinOperator",
    "GeneralizedTransformer",
    "InjectiveReLU",
    "Injectivized",
    "IntegralEquation",
    "InverseAtlas",
    "KernelIntegral",
    "LatentOperator",
    "LeraySchauderOperator",
    "Lifting",
    "MeshTransformer",
    "Mixture",
    "NeuralOperator",
    "OperatorLayer",
    "Posterior",
    "SliceAttention",
    "TaylorPatches",
    "Volterra",
]
