"""What a kernel says about itself. Outside this package, nothing asks for a kernel's class."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

if TYPE_CHECKING:
    from .kernel import Kernel


class Profile(NamedTuple):
    """A function of |scale (x - y)|²."""

    name: str | None  # one of `PROFILES`, if the native kernels have it
    scale: Callable[[Tensor], Tensor]  # for points like these
    in_units: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # x, y and their scale
    is_ordinary: Callable[[], bool]  # whether the lengths are known to be far from overflow
    lengthscale: float | tuple[float, ...] | Tensor
    is_bump: bool  # whether it is known to lie between 0 and 1

    @property
    def is_isotropic(self) -> bool:
        """Whether all axes share one lengthscale."""
        given = self.lengthscale
        return given.numel() == 1 if isinstance(given, Tensor) else not isinstance(given, tuple)


class Network(NamedTuple):
    net: nn.Module
    inputs: tuple[str, ...]
    output: str


class Projections(NamedTuple):
    layers: tuple[nn.Module, nn.Module, nn.Module]  # of the queries, the keys and the values
    heads: int


class Ridges(NamedTuple):
    coefficients: Callable[[Tensor, Tensor], list[Tensor]]  # c, a and b on pairs
    are_constant: bool
    activation: str
    omega: float


class Description(NamedTuple):
    """The integrand is gain (x - y)^(-exponent) kernel(x, y, u(x), g(u(y))).

    At most one of the five forms is given. Without any, only calling `kernel` tells its values.
    """

    kernel: "Kernel"
    is_ours: bool = False  # whether no hook or subclass can break the claims of its class
    profile: Profile | None = None
    network: Network | None = None
    attention: Projections | None = None
    ridges: Ridges | None = None
    layer: str | None = None  # of the potential for Laplace's equation
    holds_layer: bool = False  # whether such a potential is a part of `kernel`
    reads_normals: bool = False  # whether `kernel` takes those of the sources, as a keyword
    reads_edges: bool = False  # likewise the edges' values
    is_score: bool = False  # whether `kernel` gives the scores of a softmax over the sources
    g: Callable[[Tensor], Tensor] | None = None
    exponent: Callable[[Tensor], Tensor] | None = None  # gives it on the device of its argument
    holds_singularity: bool = False  # whether `kernel` has that factor in it after all
    gain: Tensor | float | None = None  # one number, or one for each mesh
    is_on_parts: bool = False  # whether functions are complex, and come as `OnParts` has them

    @property
    def is_linear_after_g(self) -> bool:
        return self.kernel._is_linear

    @property
    def is_linear(self) -> bool:
        return self.g is None and self.kernel._is_linear

    @property
    def reads_queries(self) -> bool:
        return "u_x" in self.kernel._inputs

    @property
    def is_users(self) -> bool:
        """Whether its function may be any code."""
        return self.profile is None and self.layer is None and self.attention is None

    @property
    def is_normalised(self) -> bool:
        return self.attention is not None or self.is_score

    @property
    def is_singular(self) -> bool:
        return self.exponent is not None

    @property
    def is_radial(self) -> bool:
        return self.profile is not None and self.exponent is None

    @property
    def is_number_of_gap(self) -> bool:
        """Whether it is known to be one real number that no translation changes."""
        return self.is_radial or (self.layer is not None and self.exponent is None)

    @property
    def ties_sources(self) -> bool:
        """Whether a source's term depends on the other sources, or on where they lie."""
        return self.is_normalised or self.is_singular
