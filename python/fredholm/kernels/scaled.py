"""A multiple of a kernel, for the invertible layers. It is not public."""

from torch import Tensor

from .description import Description
from .kernel import Kernel


class Scaled(Kernel):
    """`gain` is (1 or meshes,). It joins the quadrature weights, so it cannot scale `Attention`."""

    gain: Tensor

    def __init__(self, kernel: Kernel, gain: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.register_buffer("gain", gain)
        self._inputs, self._multiplies = kernel._inputs, kernel._multiplies

    def _describe(self) -> Description:
        return self.kernel._describe()._replace(gain=self.gain)
