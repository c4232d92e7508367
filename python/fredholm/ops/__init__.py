"""The ops: checks, registration with torch, native calls and plain-torch twins."""

from .norms import Holder, Sobolev, norm
from .paths import force_path, record_paths
from .spectral import analyze, synthesize

__all__ = ["Holder", "Sobolev", "analyze", "force_path", "norm", "record_paths", "synthesize"]
