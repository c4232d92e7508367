"""Counts how often the host waits for a CUDA device, real or stand-in."""

import warnings

import torch


def waits_in(work):
    """The line of each wait in `work()`, as torch's own debug mode reports it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
