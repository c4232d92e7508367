"""The convolution coupling as a careful expert writes it in plain torch.

`weight` is (in, out, *frequencies, 2), with -K..K on the leading axes and 0..K on the last.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Convolution = Callable[[Tensor, Tensor], Tensor]


def _per_mode(spectrum: Tensor, weight: Tensor) -> Tensor:
    """One batched complex product with the modes first, which beats einsum's strided one."""
    a, b = (
        x.flatten(2).permute(2, 0, 1).contiguous()
        for x in (spectrum, torch.view_as_complex(weight))
    )
    return torch.bmm(a, b).permute(1, 2, 0).unflatten(2, spectrum.shape[2:])


def truncated_matmul(
    nodes: Sequence[int], frequencies: Sequence[int], device: torch.device
) -> Convolution:
    """Only the kept modes, by one product per axis. The product over the full grid is real."""

    def waves(count: int, k: Tensor) -> Tensor:
        return torch.exp(-2j * math.pi * torch.outer(torch.arange(count), k).double() / count)

    leading = [
        waves(n, torch.arange(m) - m // 2).to(device, torch.cfloat)
        for n, m in zip(nodes[:-1], frequencies[:-1], strict=True)
    ]
    last = waves(nodes[-1], torch.arange(frequencies[-1]))
    doubled = 2 - (torch.arange(frequencies[-1]) == 0).double()
    analysis = torch.view_as_real(last / math.prod(nodes)).flatten(1).to(device, torch.float32)
    synthesis = (
        torch.view_as_real(last * doubled).flatten(1).T.contiguous().to(device, torch.float32)
    )
    inverses = [table.mH.resolve_conj().contiguous() for table in leading]

    def convolve(u: Tensor, weight: Tensor) -> Tensor:
        x = torch.view_as_complex((u @ analysis).unflatten(-1, (-1, 2)))
        for axis, table in enumerate(leading):
            x = (x.movedim(2 + axis, -1).contiguous() @ table).movedim(-1, 2 + axis)
        x = _per_mode(x, weight)
        for axis, table in enumerate(inverses):
            x = (x.movedim(2 + axis, -1).contiguous() @ table).movedim(-1, 2 + axis)
        return torch.view_as_real(x.contiguous()).flatten(-2) @ synthesis

    return convolve


def full_fft(nodes: Sequence[int], frequencies: Sequence[int], device: torch.device) -> Convolution:
    """One axis at a time, dropping the unused modes before the next axis is transformed."""
    kept = [
        ((torch.arange(m) - m // 2) % n).to(device)
        for n, m in zip(nodes[:-1], frequencies[:-1], strict=True)
    ]

    def convolve(u: Tensor, weight: Tensor) -> Tensor:
        x = torch.fft.rfft(u, norm="forward")[..., : frequencies[-1]]
        for axis, index in enumerate(kept, 2):
            x = torch.fft.fft(x, dim=axis, norm="forward").index_select(axis, index)
        x = _per_mode(x, weight)
        for axis, index in enumerate(kept, 2):
            padded = x.new_zeros(*x.shape[:axis], nodes[axis - 2], *x.shape[axis + 1 :])
            x = torch.fft.ifft(padded.index_copy_(axis, index, x), dim=axis, norm="forward")
        return torch.fft.irfft(x, nodes[-1], norm="forward")

    return convolve


def whole_fft(
    nodes: Sequence[int], frequencies: Sequence[int], device: torch.device
) -> Convolution:
    """One rfftn and one irfftn, which is the faster way once most modes are kept."""
    axes = [
        ((torch.arange(m) - m // 2) % n).to(device)
        for n, m in zip(nodes[:-1], frequencies[:-1], strict=True)
    ]
    index = (..., *(torch.meshgrid(*axes, indexing="ij") if axes else ()), slice(frequencies[-1]))
    dims = tuple(range(2, 2 + len(nodes)))

    def convolve(u: Tensor, weight: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(u, dim=dims, norm="forward")
        padded = spectrum.new_zeros(len(u), weight.shape[1], *spectrum.shape[2:])
        padded[index] = _per_mode(spectrum[index], weight)
        return torch.fft.irfftn(padded, nodes, dim=dims, norm="forward")

    return convolve
