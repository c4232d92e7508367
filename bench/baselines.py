"""The convolution coupling and an FNO as a careful expert writes it in plain torch.

`weight` is (in, out, *frequencies, 2), with -K..K on the leading axes and 0..K on the last.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Convolution = Callable[[Tensor, Tensor], Tensor]
Transform = Callable[[Sequence[int], Sequence[int], torch.device], Convolution]


def _per_mode(spectrum: Tensor, weight: Tensor) -> Tensor:
    """One batched complex product with the modes first, which beats einsum's strided one."""
    a, b = (
        x.flatten(2).permute(2, 0, 1).contiguous()
        for x in (spectrum, torch.view_as_complex(weight))
    )
    return torch.bmm(a, b).permute(1, 2, 0).unflatten(2, spectrum.shape[2:])


def _hermitian(spectrum: Tensor) -> Tensor:
    """Makes the last axis's constant mode that of a real function, in place.

    The CPU's inverse FFT ignores the rest, and so pays nothing here. cuFFT has no result for it.
    """
    if spectrum.is_cuda:
        constant = spectrum[..., 0]
        mirrored = constant.flip(list(range(2, constant.dim())))
        spectrum[..., 0] = (constant + mirrored.conj()) / 2
    return spectrum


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
        x = torch.view_as_complex((u @ analysis).float().unflatten(-1, (-1, 2)))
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
        x = torch.fft.rfft(u.float(), norm="forward")[..., : frequencies[-1]]
        for axis, index in enumerate(kept, 2):
            x = torch.fft.fft(x, dim=axis, norm="forward").index_select(axis, index)
        x = _hermitian(_per_mode(x, weight))
        for axis, index in enumerate(kept, 2):
            padded = x.new_zeros(*x.shape[:axis], nodes[axis - 2], *x.shape[axis + 1 :])
            x = torch.fft.ifft(padded.index_copy_(axis, index, x), dim=axis, norm="forward")
        return torch.fft.irfft(x, nodes[-1], norm="forward")

    return convolve


def whole_fft(
    nodes: Sequence[int], frequencies: Sequence[int], device: torch.device
) -> Convolution:
    """One rfftn and one irfftn, as in a SpectralConv: the faster way once most modes are kept."""
    axes = [
        ((torch.arange(m) - m // 2) % n).to(device)
        for n, m in zip(nodes[:-1], frequencies[:-1], strict=True)
    ]
    index = (..., *(torch.meshgrid(*axes, indexing="ij") if axes else ()), slice(frequencies[-1]))
    dims = tuple(range(2, 2 + len(nodes)))

    def convolve(u: Tensor, weight: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(u.float(), dim=dims, norm="forward")
        padded = spectrum.new_zeros(len(u), weight.shape[1], *spectrum.shape[2:])
        padded[index] = _hermitian(_per_mode(spectrum[index], weight))
        return torch.fft.irfftn(padded, nodes, dim=dims, norm="forward")

    return convolve


def pointwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """W x + b over the channels.

    On a GPU, the weight's gradient in a batched product is one small tile for each sample, which
    leaves most of the card idle. cuDNN splits that sum.
    """
    flat = x.flatten(2)
    if x.is_cuda:
        out = nn.functional.conv1d(flat, weight[..., None], bias)
    else:
        out = torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), flat)
    return out.unflatten(2, x.shape[2:])


def fno(
    transform: Transform, nodes: Sequence[int], modes: Sequence[int], device: torch.device
) -> Callable[[Any, Tensor], Tensor]:
    """An FNO without channel MLPs, on the parameters of a `NeuralOperator` and with its values."""
    frequencies = [*(m // 2 * 2 + 1 for m in modes[:-1]), modes[-1] // 2 + 1]
    convolve = transform(nodes, frequencies, device)
    axes = [torch.arange(n, device=device) / n for n in nodes]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"))

    def network(x: Tensor, part: Any) -> Tensor:
        hidden = nn.functional.gelu(pointwise(x, part.first.weight, part.first.bias))
        return pointwise(hidden, part.second.weight, part.second.bias)

    def forward(model: Any, u: Tensor) -> Tensor:
        x = torch.cat([u, coordinates.expand(len(u), *coordinates.shape)], 1)
        x = network(x, model.lifting)
        for layer in model.layers:
            skip = pointwise(x, layer.weight, layer.bias)
            x = skip + convolve(x, layer.integral.weight).to(skip.dtype)
            if layer.activation == "gelu":
                x = nn.functional.gelu(x)
        return network(x, model.projection)

    return forward
