"""The ops, and forms of ops, that torch has only on CUDA, or that differ there."""

import math
import warnings

import torch

from . import attention, library
from .watching import one_launch, report

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
SMALLEST_SPOILED_FFT = 64

_library = torch.library.Library("aten", "IMPL")


def _with_out_dtype(name):
    """A product of half factors with a float32 result."""

    def product(*args, out=None, **scales):
        *added, left, right, out_dtype = args
        if left.dtype != right.dtype:
            raise RuntimeError("input dtypes must be the same")
        if out_dtype != left.dtype and (out_dtype != torch.float32 or left.dtype not in HALVES):
            raise RuntimeError(
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
            )
        if out is not None and out.dtype != out_dtype:
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        with one_launch(name):
            operands = [t.to(out_dtype) for t in (*added, left, right)]
            return getattr(torch, name)(*operands, **scales, out=out)

    return product


def _softmax(op):
    def forward(x, dim, half_to_float):
        with one_launch(op.__name__):
            x = x.float() if half_to_float else x
            return op.out(x, dim, half_to_float=False, out=x.new_empty(x.shape))

    return forward


def _softmax_backward(op):
    def backward(grad, output, dim, input_dtype):
        with one_launch(op.__name__):
            out = grad.new_empty(grad.shape)
            result = op.out._schema.arguments[-1].name
            return op.out(grad, output, dim, grad.dtype, **{result: out}).to(input_dtype)

    return backward


def _inverse_real_fft(spectrum, dims, normalization, size):
    """cuFFT defines no result unless the spectrum is Hermitian. The CPU ignores the rest, and so
    does this, except at powers of two from `SMALLEST_SPOILED_FFT` on.
    """
    with one_launch("_fft_c2r"):
        out = spectrum.new_empty(0, dtype=spectrum.dtype.to_real())
        rows = aten._fft_c2c(spectrum, dims[:-1], 0, forward=False) if dims[:-1] else spectrum
        own_mirrors = torch.arange(1 + (size % 2 == 0), device=rows.device) * (size // 2)
        rest = rows.imag.index_select(dims[-1], own_mirrors).sum(dims[-1], keepdim=True)
        aten._fft_c2r.out(spectrum, dims, normalization, size, out=out)
        if size >= SMALLEST_SPOILED_FFT and size.bit_count() == 1:
            count = math.prod(out.shape[dim] for dim in dims)
            out += rest / count ** (normalization / 2)
        shares = (t.abs().nan_to_num(0, 0).sum().to("cpu", non_blocking=True) for t in (rest, rows))
        is_hermitian = next(shares) <= 1e-4 * next(shares)
    if not is_hermitian:
        report("undefined", "_fft_c2r")
    return out


def _record_stream(tensor, stream):
    library.load().standin_record_stream(tensor._cdata, stream.stream_id)


def register():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            for overload in ("dtype", "dtype_out"):
                _library.impl(f"{name}.{overload}", _with_out_dtype(name), "CUDA")
        for name in ("_softmax", "_log_softmax"):
            backward = f"{name}_backward_data"
            _library.impl(name, _softmax(getattr(aten, name)), "CUDA")
            _library.impl(backward, _softmax_backward(getattr(aten, backward)), "CUDA")
        _library.impl("record_stream", _record_stream, "CUDA")
        _library.impl("_fft_c2r", _inverse_real_fft, "CUDA")
        for key in ("CUDA", "AutogradCUDA"):
            _library.impl("scaled_dot_product_attention", attention.attend, key)
