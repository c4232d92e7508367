"""The cases for `accelerate`. Their one baseline is what neuraloperator's users have now."""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, Source, both_ways
from .spectral import FNO_PRECISIONS


def _case(model: nn.Module, call: Callable[[nn.Module], Tensor]) -> Case:
    faster = fh.interop.accelerate(copy.deepcopy(model))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "When it changes the resolution")
        grad = torch.randn_like(call(faster))
    own, theirs = (both_ways(list(m.parameters()), grad) for m in (faster, model))
    original = Baseline(
        "before", partial(call, model), source=Source.PEER, modes=Mode.EAGER, use=theirs
    )
    return Case(partial(call, faster), own, [original], precisions=FNO_PRECISIONS)


def _on_grid(name: str, options: Options) -> Case:
    from neuralop.models import FNO, TFNO, UNO

    batch, width, nodes, modes = options.sized(
        quick=(2, 4, 32, 8), cpu=(16, 32, 128, 24), gpu=(32, 32, 128, 24)
    )
    if name == "UNO":
        model = UNO(
            1,
            1,
            width,
            n_layers=5,
            uno_out_channels=[width, 2 * width, 2 * width, 2 * width, width],
            uno_n_modes=[[modes // share] * 2 for share in (1, 2, 2, 2, 1)],
            uno_scalings=[[scale] * 2 for scale in (1, 0.5, 1, 2, 1)],
            channel_mlp_skip="linear",  # the default cannot change the number of channels
        )
    else:
        model = {"FNO": FNO, "TFNO": TFNO}[name]((modes, modes), 1, 1, width)
    u = torch.randn(batch, 1, nodes, nodes, device=options.device)
    return _case(model.to(options.device), lambda m: m(u))


def _gino(options: Options) -> Case:
    from neuralop.models import GINO

    count, nodes = options.sized(quick=(200, 4), cpu=(3586, 32), gpu=(3586, 64))
    small = {"fno_n_modes": (2, 2, 2), "in_gno_radius": 0.2, "out_gno_radius": 0.2}
    model = GINO(3, 1, **small if options.quick else {}).to(options.device)
    latent = fh.Grid((nodes,) * 3, rule="trapezoid").points.to(options.device, torch.float32)
    shell = nn.functional.normalize(torch.randn(1, count, 3, device=options.device), dim=2)
    surface, f = 0.5 + 0.4 * shell, torch.randn_like(shell)

    def call(model: nn.Module) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="neuralop")
            return model(surface, latent.view(1, nodes, nodes, nodes, 3), surface, f)

    case = _case(model, call)
    case.precisions = FNO_PRECISIONS[:1]  # under TF32, the original finds other neighbours
    return case


def accelerated(options: Options) -> Cases:
    """Models of neuraloperator after accelerate, forward and backward"""
    if options.has_neuralop:
        for name in ("FNO", "TFNO", "UNO"):
            yield name, partial(_on_grid, name, options)
        yield "GINO", partial(_gino, options)


GROUPS = {"accelerated": accelerated}
