"""How a benchmark case is described. `compare.py` derives its precisions and compiled forms."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .precision import PRECISIONS, Precision

Forward = Callable[..., Any]  # the part that is compiled, and that runs under autocast
Values = Sequence[Tensor | None]
Work = Callable[[], Values]  # the part that is timed; it returns what must agree
Use = Callable[[Forward], Work]


@dataclass
class Options:
    device: torch.device
    has_neuralop: bool
    compiled: bool
    quick: bool
    seed: int = 0  # of the sweep's sizes

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def sized(self, *, quick: Any, cpu: Any, gpu: Any) -> Any:
        return quick if self.quick else cpu if self.on_cpu else gpu


class Source(enum.Enum):
    TORCH = enum.auto()  # plain torch, of which the report names the best
    PEER = enum.auto()  # another library
    FREDHOLM = enum.auto()  # another way through this one


class Mode(enum.Flag):
    EAGER = enum.auto()
    COMPILED = enum.auto()
    BOTH = EAGER | COMPILED


@dataclass
class Loop:
    """A forward pass that calls `body` many times. Only the body is compiled, once."""

    drive: Callable[[Forward], Any]
    body: Forward

    def __call__(self) -> Any:
        return self.drive(self.body)


@dataclass
class Baseline:
    name: str
    forward: Forward
    source: Source = Source.TORCH
    modes: Mode = Mode.BOTH
    precisions: Sequence[Precision] = PRECISIONS
    use: Use | None = None  # if not the case's, as with parameters of its own
    compared: bool = True  # unless it computes another map, or is known to be inaccurate


def our_other_call(name: str, forward: Forward) -> Baseline:
    """One that computes something else, as a measure of cost."""
    return Baseline(name, forward, source=Source.FREDHOLM, modes=Mode.EAGER, compared=False)


@dataclass
class Entrant:
    """Ours, or one form of a baseline, with what has been measured of it."""

    name: str
    work: Work
    source: Source
    calls: int = 1  # per timing
    times: list[float] = field(default_factory=list)  # seconds per call, one for each round
    megabytes: float | None = None
    difference: float | None = None
    details: dict[str, float] = field(default_factory=dict)


@dataclass
class Case:
    ours: Forward
    use: Use
    baselines: list[Baseline]
    operations: float = 0  # multiply-adds that our algorithm needs
    traffic: float = 0  # bytes that any algorithm must read and write
    note: str = ""  # the end of its name, known only once it is built
    precisions: Sequence[Precision] = PRECISIONS
    threads: int | None = None
    least_seconds: float = 0  # a timing repeats the call for so long
    clock: Callable[[list[Entrant]], None] | None = None  # replaces the usual rounds


# Names with their builders, so that a case that cannot be built costs no other.
Cases = Iterator[tuple[str, Callable[[], Case]]]


def forward_only(forward: Forward) -> Work:
    return torch.no_grad()(lambda: [forward()])


def as_written(forward: Forward) -> Work:
    """For a forward pass that takes gradients itself, and returns a list."""
    return forward


def both_ways(inputs: Sequence[Tensor], grad: Tensor) -> Use:
    def use(forward: Forward) -> Work:
        grads = {grad.dtype: grad}  # nobody pays for a cast to the dtype of their output

        def work() -> Values:
            out = forward()
            if out.dtype not in grads:
                grads[out.dtype] = grad.to(out.dtype)
            return out, *torch.autograd.grad(out, inputs, grads[out.dtype])

        return work

    return use


def training_step(model: nn.Module, target: Tensor, **settings: Any) -> Use:
    """AdamW at the rate 0 does all its usual work, and leaves the contestants the same model."""

    def use(forward: Forward) -> Work:
        parameters = list(model.parameters())
        optimizer = torch.optim.AdamW(parameters, 0.0, **settings)

        def work() -> Values:
            out = forward()
            nn.functional.mse_loss(out.float(), target).backward()
            optimizer.step()
            gradients = [parameter.grad for parameter in parameters]
            optimizer.zero_grad()
            return out, *gradients

        return work

    return use
