"""The precision of matrix products."""

# In the order of the enum in csrc/common/context.h.
PRECISIONS = ("full", "tf32", "bfloat16", "float16")
