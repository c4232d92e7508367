"""A basis with a family of its own on each axis."""

from torch import Tensor, nn

from .basis import ProductBasis


class Product(ProductBasis):
    """The products of several bases, each of which takes the next axis or axes.

    The factors are `Fourier`, `Cosine`, `Sine`, `Legendre` or `Wavelet` bases, with up to four axes
    in all. With a `Fourier` factor, the convolution coupling commutes with shifts along its axes.

    >>> basis = fh.bases.Product(fh.bases.Fourier(8), fh.bases.Legendre(6))
    >>> channel = fh.Grid((32, 12), rule=("left", "gauss"))
    >>> fh.analyze(torch.randn(2, 3, 32, 12), basis, channel).shape
    torch.Size([2, 3, 9, 6])
    """

    _name = "product"

    def __init__(self, *bases: ProductBasis) -> None:
        if not bases or not all(isinstance(basis, ProductBasis) for basis in bases):
            raise TypeError(
                f"bases is {bases!r}, but it must be one or more bases on a box, as in "
                "Product(Fourier(16), Legendre(8)). For other functions, use Custom by itself."
            )
        super().__init__([size for basis in bases for size in basis.shape])
        self.modes = tuple(count for basis in bases for count in basis.modes)
        self.bases = nn.ModuleList(bases)
        keys = [basis._key for basis in bases]
        self._key = "*".join(keys) if self._key and all(keys) else ""

    def extra_repr(self) -> str:
        return ""

    def _families(self) -> list[tuple[ProductBasis, int]]:
        return [own for basis in self.bases for own in basis._families()]  # type: ignore[operator]

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        family, own = self._families()[axis]
        return family._values(own, x, order)

    def _on_grid(self, axis: int, x: Tensor, rule: str | None, measuring: bool) -> Tensor:
        family, own = self._families()[axis]
        return family._on_grid(own, x, rule, measuring)
