"""Workers for the `check` command, with bad kernels and only a few cases."""

import itertools
import os
import time

import standin
from fredholm import _check
from fredholm._check import cases
from fredholm.ops.dispatch import backend


def plant(after, *, on_cards_alone=False):
    """Runs after[kernel](*arguments) whenever that kernel has run."""
    call = backend.call

    def planted(kernel, like, *args, **options):
        result = call(kernel, like, *args, **options)
        if kernel in after and (like.is_cuda or not on_cards_alone):
            after[kernel](*args)
        return result

    backend.call = planted


def keep_cases(small, large=0):
    every, every_large = cases.small, cases.at_training_size
    cases.small = lambda: (case for case in every() if case.name in small)
    cases.at_training_size = lambda shrink: itertools.islice(every_large(shrink), large)


def on_the_processor(*args):
    keep_cases(["Legendre on Grid[301]", "gradient", "solve"])
    backend.module.instruction_sets = lambda: [backend.instruction_set]
    plant(
        {
            "mix": lambda *_: os.abort(),
            "mlp_backward": lambda *_: time.sleep(600),
            "stencil": lambda fields: fields[1].mul_(1.01),
        }
    )
    _check.work(*args)


def with_an_illegal_address(*args):
    standin.activate()
    keep_cases(["gradient", "the 5 nearest in 2 dimensions with radius=None"])
    plant(
        {"stencil": lambda *_: standin.poison(), "nearest": lambda *_: standin.poison()},
        on_cards_alone=True,
    )
    _check.work(*args)


def wrong_in_a_trial_alone(*args):
    standin.activate()
    keep_cases([], large=1)
    plant({"mix": lambda a, b, out, *_: out.mul_(2)})
    _check.work(*args)
