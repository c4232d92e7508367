"""A network as the kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._common.module import activation_name
from .._common.user_code import is_exactly
from .description import Description, Network
from .kernel import INPUTS, Kernel, concatenated

_NAMES = (*INPUTS, "x-y", "edge")
_OUTPUTS = ("integrand", "diagonal", "matrix")


class MLP(Kernel):
    """A network of the query point x, the source point y, and u at both.

    Args:
        net: your own module, fed the `inputs` concatenated in the order given.
        inputs: any of x, y, u_x, u_y, x-y, and edge for the `edge_values` of the call.
        output: integrand for net(...) itself; diagonal for net(...) * u(y); matrix for net(...)
            reshaped to (out_channels, channels), times u(y).

    The fused kernels take an `nn.Sequential` that starts with a `Linear` layer, and goes on with
    those, `LayerNorm`, ReLU, LeakyReLU, GELU, SiLU, Tanh and Sigmoid, all without hooks or a
    `forward` of their own. Any other network is evaluated in tiles.

    >>> net = torch.nn.Sequential(torch.nn.Linear(7, 32), torch.nn.GELU(), torch.nn.Linear(32, 3))
    >>> kernel = fh.kernels.MLP(net, inputs=("x", "y", "u_y"), output="diagonal")
    >>> fh.kernel_integral(kernel, torch.randn(2, 3, 8, 8), fh.Grid((8, 8), rule="gauss")).shape
    torch.Size([2, 3, 8, 8])
    """

    def __init__(
        self, net: nn.Module, inputs: Sequence[str] = INPUTS, output: str = "integrand"
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(
                f"net is {net!r}, but it must be a module. For a function, use Nonlinear."
            )
        names = tuple(inputs) if isinstance(inputs, tuple | list) else ()
        if not names or not all(name in _NAMES and names.count(name) == 1 for name in names):
            raise ValueError(
                f"inputs is {inputs!r}, but it must be a tuple of some of {', '.join(_NAMES)}, "
                "each at most once."
            )
        if output not in _OUTPUTS:
            raise ValueError(f"output is {output!r}, but it must be one of {', '.join(_OUTPUTS)}.")
        self.net = net
        self.inputs = self._inputs = names
        self.output = output
        self._multiplies = output != "integrand"

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, edge: Any = None
    ) -> Tensor:
        given = {"x": x, "y": y, "u_x": u_x, "u_y": u_y, "edge": edge}
        out = self.net(
            concatenated([x - y if name == "x-y" else given[name] for name in self.inputs])
        )
        if self.output != "matrix" or u_y is None:
            return out
        self._check_outputs(out.shape[-1], u_y.shape[-1])
        return out.unflatten(-1, (out.shape[-1] // u_y.shape[-1], u_y.shape[-1]))

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, output={self.output!r}"

    def _meaning(self) -> dict[str, Any]:
        parts = [m for m in self.net.modules() if type(m).__module__ == nn.ReLU.__module__]
        own = {"inputs": self.inputs, "output": self.output}
        return super()._meaning() | own | {"activations": [activation_name(m) for m in parts]}

    def _describe(self) -> Description:
        plain = Description(self, reads_edges="edge" in self.inputs)
        if not self._is(MLP):
            return plain
        return plain._replace(is_ours=True, network=Network(self.net, self.inputs, self.output))

    def _check_suits(self, u: Tensor, dimension: int, edge_features: int = 0) -> None:
        """Checks the network's ends, if they are visible."""
        if not self._is(MLP):
            return
        channels = u.shape[1]
        layers = list(self.net) if is_exactly(self.net, nn.Sequential) else [self.net]
        sizes = {name: channels if name.startswith("u") else dimension for name in self.inputs}
        if "edge" in sizes:
            sizes["edge"] = edge_features
        first, last = (layers[0], layers[-1]) if layers else (None, None)
        if is_exactly(first, nn.Linear) and 0 < first.in_features != sum(sizes.values()):
            raise ValueError(
                f"net takes {first.in_features} features, but its inputs have {sizes}. Give its "
                f"first layer {sum(sizes.values())}, or change inputs."
            )
        if is_exactly(last, nn.Linear):
            self._check_outputs(last.out_features, channels)
        self._check_parameters(u)

    def _check_outputs(self, count: int, channels: int) -> None:
        if self.output == "matrix" and (channels == 0 or count % channels != 0):
            raise ValueError(
                f"net gives {count} features, but output='matrix' needs out_channels times the "
                f"{channels} channels of u."
            )
        if self.output == "diagonal" and 1 != count != channels != 1:
            raise ValueError(
                f"net gives {count} features, but output='diagonal' needs 1, or one for each of "
                f"the {channels} channels of u."
            )
