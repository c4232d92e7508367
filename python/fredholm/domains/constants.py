"""A cache for tensors that depend only on a description, such as a grid's weights."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def cached_constants(build: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `build(*description, device)`.

    It runs in a thread of its own. torch keeps its modes per thread, so the result is a plain
    tensor even if first asked for under inference mode, autocast, a default device or `torch.func`.
    Entries on an accelerator are never dropped, because a captured CUDA graph may point at them.
    """

    def isolated(*args: Any) -> Result:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(build, *args).result()

    recent = functools.lru_cache(64)(isolated)
    forever = functools.cache(isolated)

    @functools.wraps(build)
    def lookup(*args: Any) -> Result:
        return (recent if args[-1].type == "cpu" else forever)(*args)

    return lookup
