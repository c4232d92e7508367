"""`scaled_dot_product_attention`, which picks its kernel by torch's rules for sm_80 and later."""

import math

import torch
from torch.backends import cuda as enabled

from . import watching

HALVES = (torch.float16, torch.bfloat16)


def _suits_a_fused_kernel(query, key, value, enable_gqa):
    tensors = (query, key, value)
    return (
        all(t.is_cuda and t.dim() == 4 and t.dtype == query.dtype for t in tensors)
        and all(t.numel() > 0 and t.stride(-1) == 1 for t in tensors)
        and len(query) == len(key) == len(value)
        and key.shape[1] == value.shape[1]
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
    )


def can_use_flash(query, key, value, attn_mask, is_causal, enable_gqa):
    return (
        enabled.flash_sdp_enabled()
        and _suits_a_fused_kernel(query, key, value, enable_gqa)
        and query.dtype in HALVES
        and attn_mask is None
        and query.shape[-1] == key.shape[-1] == value.shape[-1] <= 256
        and not (is_causal and query.shape[-2] != key.shape[-2])
    )


def can_use_efficient(query, key, value, attn_mask):
    return (
        enabled.mem_efficient_sdp_enabled()
        and _suits_a_fused_kernel(query, key, value, enable_gqa=False)
        and query.dtype in (*HALVES, torch.float32)
        and all(t.shape[-1] * t.itemsize % 16 == 0 for t in (query, key, value))
        and (attn_mask is None or attn_mask.stride(-1) == 1)
    )


def _fused(query, key, value, attn_mask, is_causal, scale):
    """Like CUDA's fused kernels, the CPU's stores no matrix and has no second derivative."""
    width = max(query.shape[-1], value.shape[-1])
    padded = [torch.nn.functional.pad(t, (0, width - t.shape[-1])) for t in (query, key, value)]
    out, _ = torch._scaled_dot_product_flash_attention_for_cpu(
        *padded,
        is_causal=is_causal,
        attn_mask=attn_mask,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
    )
    return out[..., : value.shape[-1]]


def attend(
    query, key, value, attn_mask=None, dropout_p=0, is_causal=False, *, scale=None, enable_gqa=False
):
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if can_use_flash(query, key, value, attn_mask, is_causal, enable_gqa):
        kernel = "flash"
    elif can_use_efficient(query, key, value, attn_mask):
        kernel = "efficient"
    elif enabled.math_sdp_enabled():
        kernel = "math"
    else:
        raise RuntimeError("No available kernel. Aborting execution.")
    watching.report("attention", kernel)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -math.inf).to(query.dtype)
    if kernel != "math" and dropout_p == 0:
        with watching.one_launch(f"{kernel}_attention"):
            return _fused(query, key, value, attn_mask, is_causal, scale)
    return torch._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]
