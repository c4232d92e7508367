"""The patches of a domain's meshes, and whatever else is worth keeping while its points live.

Where tensors cannot be read, as in a compiled graph or under `vmap`, two ops choose the patches
instead. They know the points only by their values, and do not know the cells.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.checks import WAITING
from ..._common.constants import built, finished, isolated, recall, remember
from ..._common.nested import tensors_in
from ..._torch_private import is_in_torch_func, untraced, version
from ..meshes.cells import Cells
from .neighbours import Sites
from .patches import Patches, patches_of, width_of
from .polynomials import Shape

if TYPE_CHECKING:
    from ..points import Points

Result = TypeVar("Result")


def is_readable(*tensors: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(
        type(t) in (Tensor, torch.nn.Parameter)
        and not t.is_meta
        and torch.func.debug_unwrap(t, recurse=False) is t
        for t in tensors
    )


def is_fixed(t: Tensor) -> bool:
    """Whether it can be read, and no derivative in it can be asked for."""
    if not is_readable(t) or (t.requires_grad and torch.is_grad_enabled()):
        return False
    return forward_ad.unpack_dual(t).tangent is None


class Kept:
    """Results that hold until a domain's points or absences change. It holds no tensor of those."""

    def __init__(self, domain: Points) -> None:
        self._points, self._present = domain.points.detach().clone(), domain._present()
        self._cells, self._results = domain._cells, dict[Hashable, Any]()
        self._note(finished(domain, self._points.device))

    def get(
        self, key: Hashable, build: Callable[[], Result], results: dict[Any, Any] | None = None
    ) -> Result:
        """Plain tensors without a graph. `results` may be a dictionary that this has given."""
        results, device = self._results if results is None else results, self._points.device
        if (found := results.get(key)) is None:
            found = results[key] = built(torch.no_grad()(lambda: build()), device=device)
        if device.type == "cuda":  # or their memory could be handed out while this stream reads it
            stream = torch.cuda.current_stream(device)
            with untraced():
                for t in tensors_in(found):
                    t.record_stream(stream)
        return found

    def suits(self, domain: Points) -> bool:
        if len(self._cells) != len(domain._cells) or any(
            a is not b for a, b in zip(self._cells, domain._cells, strict=True)
        ):
            return False
        is_untouched = self._weights() is domain.weights and self._versions == _versions(domain)
        if domain.points.is_cuda and is_untouched:  # where a comparison would be a wait
            return True
        points = domain.points.detach()
        if (points.shape, points.dtype, points.device) != (
            self._points.shape,
            self._points.dtype,
            self._points.device,
        ):
            return False
        is_same = torch.equal(points, self._points) or torch.allclose(
            points, self._points, 0, 0, equal_nan=True
        )
        if is_same := is_same and torch.equal(domain._present(), self._present):
            self._note(domain)
        return is_same

    def _note(self, domain: Points) -> None:
        self._weights, self._versions = weakref.ref(domain.weights), _versions(domain)


def _versions(domain: Points) -> list[int]:
    return [version(domain.points), version(domain.weights)]


_kept = WeakIdKeyDictionary()


def kept_for(domain: Points) -> Kept:
    """By the tensor of the points, since users wrap the same one in new `Points`."""
    if is_in_torch_func():
        return isolated(kept_for, domain, device=domain.points.device)
    if (kept := _kept.get(domain.points)) is None or not kept.suits(domain):
        kept = _kept[domain.points] = Kept(domain)
    return kept


def patches(domain: Points, degree: int, least: int) -> Patches:
    """Of all meshes as one, through which the indices count."""
    if is_readable(domain.points, domain.weights):
        kept = kept_for(domain)
        sites = _sites(domain, kept)
        return kept.get(
            ("patches", degree, least),
            lambda: _joined(_stacked(sites, degree, least), domain.points.device),
        )
    return _joined(_patches_op(*_arguments(domain), degree, least), domain.points.device)


def nearest(domain: Points, at: Tensor) -> Tensor:
    """(1 or batch, q): the number in its mesh of the nearest present point to each of `at`."""
    if is_readable(domain.points, domain.weights, at):
        return isolated(_nearest, _sites(domain, kept_for(domain)), at, device=at.device)
    points, present = _arguments(domain)
    meshes = torch.broadcast_shapes(points.shape[:1], at.shape[:1])
    return _nearest_op(*[t.expand(*meshes, *t.shape[1:]) for t in (points, present, at.detach())])


def _arguments(domain: Points) -> tuple[Tensor, Tensor]:
    meshes = domain._meshes()
    return domain.points.detach().expand(meshes, -1, -1), domain._present().expand(meshes, -1)


def _sites(domain: Points, kept: Kept) -> list[Sites]:
    return kept.get("sites", lambda: _sites_of(*_arguments(domain), domain._cells))


def _sites_of(
    points: Tensor, present: Tensor, cells: Sequence[Cells | None] = (None,)
) -> list[Sites]:
    each = zip(points.cpu().numpy(), present.cpu().numpy(), strict=True)
    return [Sites(x, mask, cells[index % len(cells)]) for index, (x, mask) in enumerate(each)]


def _stacked(sites: list[Sites], degree: int, least: int, dimension: int = 0) -> list[Any]:
    """Each field as (meshes, n, ...). With `dimension`, the sizes do not depend on the points."""
    found = [patches_of(one, degree, least) for one in sites]
    d = sites[0].points.shape[1]
    m = max(dimension, *[d if p.shape.frames is None else p.shape.frames.shape[2] for p in found])

    def indices(p: Patches) -> Tensor:
        missing = 1 + width_of(m, degree) - p.indices.shape[1]
        return torch.cat([p.indices, p.indices[:, :1].expand(-1, missing)], 1)

    def frames(p: Patches) -> Tensor:
        own = p.shape.frames
        own = torch.eye(d).double().expand(len(p.indices), d, d) if own is None else own
        return functional.pad(own, (0, m - own.shape[2]))

    has_frames = dimension or any(p.shape.frames is not None for p in found)
    return [
        torch.stack([indices(p) for p in found]),
        torch.stack([frames(p) for p in found]) if has_frames else None,
        torch.stack([p.shape.is_round for p in found]),
        torch.stack([p.shape.is_full for p in found]),
        torch.stack([p.shape.degrees for p in found]),
    ]


def _joined(fields: list[Any], device: torch.device) -> Patches:
    indices, *shape = (None if t is None else t.to(device) for t in fields)
    assert indices is not None
    starts = torch.arange(len(indices), device=device)[:, None, None] * indices.shape[1]
    rest: list[Any] = [None if t is None else t.flatten(0, 1) for t in shape]
    return Patches((indices + starts).flatten(0, 1), Shape(*rest))


def _nearest(sites: list[Sites], at: Tensor) -> Tensor:
    places = at.detach().cpu().double().numpy()
    found = np.zeros((max(len(sites), len(places)) if len(places) else 0, at.shape[1]), np.int64)
    for index, row in enumerate(found):
        if len(own := sites[index % len(sites)]) > 0:
            row[:] = own.firsts[own.nearest(places[index % len(places)])[:, 0]]
    return torch.from_numpy(found).to(at.device)


def _by_values(
    search: Callable[..., list[Tensor]], tensors: Sequence[Tensor], *options: int
) -> list[Tensor]:
    """search(*tensors, *options), which runs once for the same values. An op must give copies."""
    device, on_host = tensors[0].device, [t.detach().cpu() for t in tensors]
    values = [(t.shape, t.dtype, hashlib.blake2b(t.numpy().tobytes()).digest()) for t in on_host]
    if (found := recall(key := (search, device, *options, *values))) is None:
        found = built(lambda: [t.to(device) for t in search(*on_host, *options)], device=device)
        remember(key, found, device)
    return [t.clone() for t in found]


@torch.library.custom_op("fredholm::patches", mutates_args=(), tags=WAITING)
def _patches_op(points: Tensor, present: Tensor, degree: int, least: int) -> list[Tensor]:
    return _by_values(_patches_on_host, (points, present), degree, least)


def _patches_on_host(points: Tensor, present: Tensor, degree: int, least: int) -> list[Tensor]:
    return _stacked(_sites_of(points, present), degree, least, points.shape[2])


@_patches_op.register_fake
def _(points: Tensor, present: Tensor, degree: int, least: int) -> list[Tensor]:
    meshes, n, d = points.shape
    return [
        points.new_empty(meshes, n, 1 + width_of(int(d), degree), dtype=torch.int32),
        points.new_empty(meshes, n, d, d, dtype=torch.float64),
        *[points.new_empty(meshes, n, dtype=kind) for kind in (torch.bool, torch.bool, torch.int8)],
    ]


@torch.library.custom_op("fredholm::nearest_point", mutates_args=(), tags=WAITING)
def _nearest_op(points: Tensor, present: Tensor, at: Tensor) -> Tensor:
    return _by_values(_nearest_on_host, (points, present, at))[0]


def _nearest_on_host(points: Tensor, present: Tensor, at: Tensor) -> list[Tensor]:
    return [_nearest(_sites_of(points, present), at)]


@_nearest_op.register_fake
def _(points: Tensor, present: Tensor, at: Tensor) -> Tensor:
    return at.new_empty(at.shape[:2], dtype=torch.int64)


def _as_more_meshes(op: Any) -> Callable[..., Any]:
    def rule(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        def joined(t: Any, dim: int | None) -> Any:
            if not isinstance(t, Tensor):
                return t
            each = t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            return each.flatten(0, 1)

        out = op(*map(joined, args, dims))
        parts = [
            t.unflatten(0, (info.batch_size, -1))
            for t in ([out] if isinstance(out, Tensor) else out)
        ]
        return parts[0] if isinstance(out, Tensor) else parts, 0

    return rule


for _op in (_patches_op, _nearest_op):
    _op.register_vmap(_as_more_meshes(_op))
