"""What tests can see of the stand-in, and make it pretend."""

import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

from . import library


@dataclass
class Seen:
    waits: list[str] = field(default_factory=list)  # each op's name, and the line that called it
    launches: list[str] = field(default_factory=list)  # "mm" is torch's, "fredholm::mix" is ours
    attention: list[str] = field(default_factory=list)  # flash, efficient or math, for each call
    undefined: list[str] = field(default_factory=list)  # the ops that a card would not define


# For the whole process, because backward runs on a thread of its own.
_watching = {}
_thread = threading.local()


def report(what, name):
    """Appends `name` to the list `what` of every `Seen`."""
    if not getattr(_thread, "is_fused", False):
        for seen in tuple(_watching.values()):
            getattr(seen, what).append(name)


@library.Observer
def _on_wait(name):
    outside = (str(library.TORCH), str(library.SOURCE))
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith(outside)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "torch's backward"
    report("waits", f"{name.decode()} at {place}")


@library.Observer
def _on_launch(name):
    report("launches", name.decode())


@contextmanager
def watch():
    """Gives a `Seen` that receives what the device does. A torch op is one launch."""
    seen, state = Seen(), library.state()
    _watching[id(seen)] = seen
    state.on_wait, state.on_launch = _on_wait, _on_launch
    try:
        yield seen
    finally:
        del _watching[id(seen)]
        if not _watching:
            state.on_wait = state.on_launch = library.Observer()


@contextmanager
def one_launch(name):
    """The ops inside stand for one kernel."""
    report("launches", name)
    previous, _thread.is_fused = getattr(_thread, "is_fused", False), True
    try:
        yield
    finally:
        _thread.is_fused = previous


@contextmanager
def capturing():
    """Pretends that a CUDA graph is being captured. Ops still run, and a wait raises."""
    state = library.state()
    previous, state.capturing = state.capturing, True
    try:
        yield
    finally:
        state.capturing = previous


def poison():
    """As a kernel does that faults: every later launch or wait of the process raises."""
    library.state().poisoned = True
