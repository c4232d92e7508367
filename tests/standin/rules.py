"""How each torch op behaves on a real card: whether it launches, waits, varies or may use TF32."""

import ctypes
import enum

import torch

from . import library


class Kind(enum.IntEnum):
    KERNEL = 0
    VIEW = enum.auto()  # touches no values, so the CPU's code serves any device
    EMPTY = enum.auto()  # launches nothing; here its memory starts as NaN
    COPY = enum.auto()  # waits if it crosses devices and blocks
    INDEX = enum.auto()  # waits for a mask, and for indices or a value from the host
    PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()


class When(enum.IntEnum):
    NEVER = 0
    ALWAYS = enum.auto()
    IF_GIVEN = enum.auto()
    UNLESS_GIVEN = enum.auto()
    IF_ON_CARD = enum.auto()
    IF_FLOATING = enum.auto()


# The structs of these names in kernels.cpp.
class Condition(ctypes.Structure):
    _fields_ = (("when", ctypes.c_int32), ("deciding", ctypes.c_int32))


class Rule(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        ("waits", Condition),
        ("varies", Condition),
        ("factors", ctypes.c_int32),
    )


_KINDS = {
    Kind.VIEW: "as_strided view _reshape_alias unfold view_as_real view_as_complex set_ is_set_to "
    "resize_",
    Kind.EMPTY: "empty empty_strided _efficientzerotensor",
    Kind.COPY: "copy_",
    Kind.INDEX: "index _index_put_impl_",
    Kind.PRODUCT: "mm bmm addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ _addmm_activation",
    Kind.CONVOLUTION: "convolution convolution_backward",
}
KINDS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
FACTORS = {"mat1", "mat2", "batch1", "batch2", "input", "weight", "grad_output"}

# A linalg function without `_ex` in its name also waits, in the `item` with which it checks errors.
_WAITING = (
    # They give a value to the host.
    "_local_scalar_dense equal "
    # The size of their output or of their work depends on values.
    "nonzero masked_select _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive "
    "bincount histc mode linalg_matrix_exp "
    # They read cuSOLVER's status.
    "_linalg_eigh _linalg_svd linalg_eig _linalg_eigvals linalg_lstsq cholesky cholesky_inverse "
    "_cholesky_solve_helper"
)
WAITING = {
    **dict.fromkeys(_WAITING.split(), (When.ALWAYS, None)),
    "repeat_interleave": (When.UNLESS_GIVEN, "output_size"),
    "segment_reduce": (When.UNLESS_GIVEN, "unsafe"),
    **dict.fromkeys(("masked_fill_.Tensor", "index_fill_.int_Tensor"), (When.IF_ON_CARD, "value")),
    **dict.fromkeys(("normal.float_Tensor", "normal.Tensor_Tensor"), (When.IF_ON_CARD, "std")),
}

# Those that the documentation of `torch.use_deterministic_algorithms` lists as raising on CUDA.
_VARYING = (
    "median.dim_values nanmedian.dim_values histc put_ index_reduce index_reduce_ "
    "grid_sampler_2d_backward grid_sampler_3d_backward upsample_linear1d_backward "
    "upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward "
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
    "avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward "
    "adaptive_max_pool2d_backward max_pool3d_with_indices_backward"
)
VARYING = {
    **dict.fromkeys(_VARYING.split(), (When.ALWAYS, None)),
    "bincount": (When.IF_GIVEN, "weights"),
    **dict.fromkeys(("cumsum", "cumsum_"), (When.IF_FLOATING, "self")),
}


def _rule(full_name):
    name, _, overload = full_name.partition(".")

    def arguments():
        return [a.name for a in torch._C._get_schema(f"aten::{name}", overload).arguments]

    def condition(table):
        when, deciding = table.get(full_name) or table.get(name) or (When.NEVER, None)
        return Condition(when, arguments().index(deciding) if deciding else 0)

    rule = Rule(KINDS.get(name, Kind.KERNEL), condition(WAITING), condition(VARYING))
    if rule.kind in (Kind.PRODUCT, Kind.CONVOLUTION):
        factors = FACTORS | {"self"} if name in ("mm", "bmm") else FACTORS
        rule.factors = sum(1 << i for i, each in enumerate(arguments()) if each in factors)
    return rule


def _needs_a_kernel(op):
    """The others are made of these, as on a card."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(op, "CPU") or has_kernel(op, "CUDA"):
        return True
    # Their shared code would call into torch's CUDA library.
    return op in ("aten::copy_", "aten::convolution", "aten::convolution_backward")


def register():
    for op in torch._C._dispatch_get_all_op_names():
        if op.startswith("aten::") and _needs_a_kernel(op):
            name = op.removeprefix("aten::")
            library.load().standin_register(name.encode(), ctypes.byref(_rule(name)))
