"""A replacement for neuraloperator's SpectralConv in new models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._common.checks import check_count, check_counts
from .._common.module import Module
from .._common.nested import with_each
from .._common.user_code import current
from ..bases.basis import MAX_AXES
from ..domains.grid import unit_grid
from ..ops.resampling import resample
from .convolution import (
    analysed,
    axes_of,
    bicubic_by_products,
    check_grid_input,
    expansion,
    kept_modes,
    mixed_densely,
    output_size,
)


class _Weight(Module, nn.ParameterDict):
    """Holds the key `tensor`, and stands for it in torch's functions, as neuraloperator's does."""

    @property
    def shape(self) -> torch.Size:
        return self.to_tensor().shape

    def to_tensor(self) -> Tensor:
        return current(self, "tensor")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = with_each(cls, cls.to_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _refuse_newer(options: dict[str, Any]) -> None:
    """Newer versions pass keywords for further features, which None turns off."""
    for name, value in options.items():
        if value is not None:
            raise TypeError(
                f"{name} is {value!r}, but fh.interop.SpectralConv has no such feature. Pass None, "
                "or use neuraloperator's own layer for this model."
            )


class SpectralConv(Module):
    """The layer of an FNO, for `neuralop.models.FNO(..., conv_module=fh.interop.SpectralConv)`.

        y[o](p) = bias[o] + Re sum_k mu(k) (sum_i weight[i, o, k] c[i, k]) exp(2 pi i k.p)

    c is the mean of x exp(-2 pi i k.p) over the grid. mu is 1 where the last component of k is 0 or
    a grid's Nyquist frequency, and 2 elsewhere. It computes this on every grid and at every output
    size. The arguments and the state keys are those of neuraloperator's layer; factorised,
    separable, complex and reduced-precision layers are refused. The formula is real, so
    `enforce_hermitian_symmetry` changes nothing. Other keywords of newer versions must be None.

    >>> fh.interop.SpectralConv(3, 5, (8, 8))(torch.randn(2, 3, 17, 16), output_shape=(9, 32)).shape
    torch.Size([2, 5, 9, 32])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_modes: int | Sequence[int],
        complex_data: bool = False,
        max_n_modes: int | Sequence[int] | None = None,
        bias: bool = True,
        separable: bool = False,
        resolution_scaling_factor: float | Sequence[float] | None = None,
        fno_block_precision: str = "full",
        rank: Any = 1.0,
        factorization: str | None = None,
        implementation: str = "factorized",
        fixed_rank_modes: Any = False,
        decomposition_kwargs: dict[str, Any] | None = None,
        init_std: float | str = "auto",
        fft_norm: str = "forward",
        device: torch.device | str | None = None,
        enforce_hermitian_symmetry: bool = True,
        **newer: Any,
    ) -> None:
        super().__init__()
        _refuse_newer(newer)
        self.enforce_hermitian_symmetry = enforce_hermitian_symmetry
        for name, value, supported in (
            ("complex_data", complex_data, (False,)),
            ("separable", separable, (False,)),
            ("fno_block_precision", fno_block_precision, ("full",)),
            ("factorization", factorization, (None, "dense", "Dense")),
            ("fft_norm", fft_norm, ("forward",)),
        ):
            if value not in supported:
                raise ValueError(
                    f"{name} is {value!r}, but fh.interop.SpectralConv supports only "
                    f"{supported[0]!r}. Use neuraloperator's own layer for this model."
                )
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.order = len(check_counts("n_modes", n_modes))
        if self.order > MAX_AXES:
            raise ValueError(f"n_modes is {n_modes}, but at most {MAX_AXES} axes are supported.")
        self.n_modes = n_modes
        self.max_n_modes = (
            self.n_modes if max_n_modes is None else self._per_axis("max_n_modes", max_n_modes)
        )
        factors = resolution_scaling_factor
        if isinstance(factors, int | float):
            factors = [factors] * self.order
        if factors is not None and (len(factors) != self.order or min(factors) <= 0):
            raise ValueError(
                f"resolution_scaling_factor is {resolution_scaling_factor}, but it must be one "
                f"positive number, or one for each of the {self.order} axes."
            )
        self.resolution_scaling_factor = factors
        std = (2 / (in_channels + out_channels)) ** 0.5 if init_std == "auto" else float(init_std)
        shape = (in_channels, out_channels, *self.max_n_modes)
        self.weight = _Weight(
            {"tensor": std * torch.randn(shape, dtype=torch.cfloat, device=device)}
        )
        self.bias = (
            nn.Parameter(std * torch.randn(out_channels, *[1] * self.order, device=device))
            if bias
            else None
        )

    @property
    def n_modes(self) -> list[int]:
        """The modes in use. As in neuraloperator, the last axis's m reads back as m // 2 + 1."""
        return self._n_modes

    @n_modes.setter
    def n_modes(self, n_modes: int | Sequence[int]) -> None:
        *leading, last = self._per_axis("n_modes", n_modes)
        self._n_modes = [*leading, last // 2 + 1]

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None, **newer: Any) -> Tensor:
        _refuse_newer(newer)
        weight = self.weight.to_tensor()
        check_grid_input(x, weight.shape[0], self.order, weight)
        size = output_size(self, x, output_shape)
        stored = axes_of(weight)
        kept = kept_modes(self.n_modes, stored, axes_of(x), size)
        starts = [*[m // 2 - k // 2 for m, k in zip(stored[:-1], kept[:-1], strict=True)], 0]
        spectrum, last = mixed_densely(analysed(x, kept), weight, starts, kept), 2 * (kept[-1] - 1)
        ends_at_nyquist = last == x.shape[-1] or last == size[-1]
        out = expansion(spectrum, size, ends_at_nyquist=bool(ends_at_nyquist))
        return out.values(self.bias).to(x.dtype)

    def transform(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """Resamples a skip branch like neuraloperator: linear in 1-D, bicubic in 2-D, else FFT."""
        size = output_size(self, x, output_shape)
        if size == tuple(x.shape[2:]):
            return x
        if len(size) > 2:
            return resample(x, unit_grid(x.shape[2:], "left"), unit_grid(size, "left"))
        if x.is_cuda and torch.are_deterministic_algorithms_enabled():
            # Of torch's modes, only the bilinear one has a backward that repeats.
            if len(size) == 2:
                return bicubic_by_products(x, size)
            line = functional.interpolate(
                x[:, :, None], (1, *size), mode="bilinear", align_corners=True
            )
            return line[:, :, 0]
        return functional.interpolate(
            x, size, mode="linear" if len(size) == 1 else "bicubic", align_corners=True
        )

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, n_modes={self.n_modes}"

    def _per_axis(self, name: str, value: int | Sequence[int]) -> list[int]:
        counts = check_counts(name, value)
        if len(counts) != self.order:
            raise ValueError(
                f"{name} is {value}, but the layer has {self.order} axes. Give one count per axis."
            )
        return list(counts)
