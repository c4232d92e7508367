"""The integral softmax."""

from typing import Any

from torch import Tensor, nn

from .._common.checks import check_count
from .._common.user_code import overrides
from .description import Description, Projections
from .kernel import Kernel


class Attention(Kernel):
    """out(x) = sum_j softmax_j(<A u(x), B u(y_j)> / sqrt(d) + log w_j) V u(y_j), for each head.

    The quadrature weights make it converge as the mesh is refined. A, B and V are the bias-free
    linear layers `query`, `key` and `value`. It is normalised over the sources, so it has no value
    on a single pair and cannot be called by itself.

    Args:
        out_channels, key_channels: over all heads, which share them equally; d is one head's key
            channels. Both default to `in_channels`.

    >>> kernel = fh.kernels.Attention(8, heads=2)
    >>> fh.kernel_integral(kernel, torch.randn(3, 8, 20), fh.Grid(20, rule="gauss")).shape
    torch.Size([3, 8, 20])
    """

    _inputs = ("u_x", "u_y")
    _multiplies = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        key_channels: int | None = None,
        heads: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.heads = check_count("heads", heads)

        def shared(name: str, given: int | None) -> int:
            count = self.in_channels if given is None else check_count(name, given)
            if count % self.heads != 0:
                raise ValueError(f"{name} is {count}, but it must be a multiple of heads={heads}.")
            return count

        self.out_channels = shared("out_channels", out_channels)
        self.query = nn.Linear(self.in_channels, shared("key_channels", key_channels), bias=False)
        self.key = nn.Linear(self.in_channels, self.query.out_features, bias=False)
        self.value = nn.Linear(self.in_channels, self.out_channels, bias=False)

    def extra_repr(self) -> str:
        return f"heads={self.heads}"

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"heads": self.heads}

    def _describe(self) -> Description:
        # It has no value on a pair for a hook to see, so only a `forward` can change it.
        if overrides(self, Attention, ["forward"]):
            return Description(self)
        form = Projections((self.query, self.key, self.value), self.heads)
        return Description(self, is_ours=True, attention=form)

    def _check_suits(self, u: Tensor, dimension: int, edge_features: int = 0) -> None:
        if overrides(self, Attention, ["forward"]):
            return
        if u.shape[1] != self.in_channels:
            raise ValueError(
                f"u has {u.shape[1]} channels but the kernel has in_channels={self.in_channels}."
            )
        self._check_parameters(u)
