"""From a kernel on its geometry to that geometry with its correction."""

import math

import torch
from torch import Tensor

from ...._common.checks import in_precision
from ....domains import Domain, Grid
from ....domains.axes.rules import cell_count
from ....domains.meshes.elements import ELEMENTS
from ....domains.meshes.normals import across
from ....kernels.description import Description
from ...modules import doubled
from ...search.nearest import nearest
from ...search.periodic import Box, search_periodic
from ..gap_forms import gap_form
from ..geometry import Geometry
from ..plans.base import Plan
from ..sides import count_samples
from .cells import RADII, Mesh, mesh_of
from .closed import Closure, LayerOfOne, completed, jumps_of, shares_of, with_laplace
from .correction import CLASSES, Entries, Stencil, summed_at
from .integrals import Function, Problem, corrections

_EVEN_RULES = ("left", "midpoint", "trapezoid")
# Of a source's spacing. Nearer than that, its term in the plain sum would cancel badly.
_CLOSE, _CLOSE_WITH_NORMALS = 0.02, 0.15
_CREASED = 0.97  # the length of a vertex's mean normal


def corrected(
    description: Description,
    geometry: Geometry,
    domain: Domain,
    like: Tensor,
    radius: float | None,
    layer_of_one: LayerOfOne,
) -> Geometry:
    """Neither the geometry nor the correction has the kernel's gain."""
    plan = Plan(description, geometry, "float32")
    values = plan.pointwise(like.flatten(2)).detach()
    if radius is None and (stencil := _stencil(plan, values)) is not None:
        return geometry._replace(correction=stencil)
    values = values[:, : values.shape[1] // (1 + description.is_on_parts)]
    description.kernel._check_suits(values, geometry.dimension)
    count = count_samples(*geometry.queries, *geometry.sources)
    layer = (description.layer or "other") if radius is None and geometry.box is None else None
    meshes = []
    for k in range(count):
        function = _function(description, geometry, values, radius, k if count > 1 else None)
        meshes.append(_on_mesh(geometry.of_samples(slice(k, k + 1)), domain, k, function, layer))
    entries, stand_ins, normals, closures = zip(*meshes, strict=True)
    rows, columns, parts, _ = zip(*entries, strict=True)
    numbers = torch.cat([torch.full_like(own, k) for k, own in enumerate(rows)])
    found = Entries(
        torch.cat(rows),
        torch.cat(columns),
        in_precision(torch.cat(parts, 1), like.dtype),
        numbers if count > 1 else None,
    )
    x, places = geometry.queries.points, torch.stack(stand_ins)
    geometry = geometry._replace(
        correction=found,
        stand_ins=None if (places == x).all() else places,
        normals=None if geometry.normals is None else torch.stack(normals).to(geometry.normals),
    )
    known = [own for own in closures if own is not None]
    return completed(geometry, known, layer_of_one) if known else geometry


def _on_mesh(
    geometry: Geometry, domain: Domain, number: int, function: Function, layer: str | None
) -> tuple[Entries, Tensor, Tensor | None, Closure | None]:
    """Also gives the queries' places and the sources' normals. `layer` is None for a sum over less
    than the whole surface.
    """
    (queries, sources), volume = geometry[:2], geometry.volume
    x, y, weights = (t[0].double() for t in (queries.points, sources.points, sources.weights))
    weights = weights[:, 0] * (1 if volume is None else volume.flatten()[number % len(volume)])
    present = (
        torch.ones_like(x[:, 0]).bool() if queries.present is None else queries.present[0, :, 0]
    )
    mesh = mesh_of(domain, number, y, geometry.box, has_normals=geometry.normals is not None)
    normals = None if geometry.normals is None else _at_creases(mesh, geometry.normals[0].double())
    eps = max(torch.finfo(side.points.dtype).eps for side in (queries, sources))
    is_known = layer == "double" and mesh.is_closed
    close = (_CLOSE if normals is None else _CLOSE_WITH_NORMALS) * weights ** (1 / mesh.dimension)
    places = x.detach()
    if len(x) > 0 and not torch.equal(x, y):
        places = _places(x.detach(), y.detach(), close.detach(), geometry.box)
    problem = Problem(function, mesh, y, weights, normals, geometry.box, eps, not is_known)
    jumps = jumps_of(problem) if layer == "other" else None
    if jumps is not None:
        problem = problem._replace(function=with_laplace(function))
    found, is_on = corrections(problem, x, places, present)
    if jumps is None and layer != "double":
        return found, places, normals, None
    laplace, shares = found.values[:1, :, -1:].real, shares_of(problem, x, found, is_on)
    if jumps is None:
        return found, places, normals, Closure(laplace, torch.ones_like(shares), shares)
    closure = Closure(laplace, jumps[:, found.columns], shares)
    return found._replace(values=found.values[..., :-1]), places, normals, closure


def _places(x: Tensor, y: Tensor, close: Tensor, box: Box | None) -> Tensor:
    """A query takes that of a source that is close, so that the plain sum leaves the pair out."""
    clouds = (x[None], y[None], torch.ones_like(x[None, :, 0]).bool(), close[None] > 0)
    _, first = nearest(*clouds, 1, None) if box is None else search_periodic(*clouds, 1, None, *box)
    gaps = x - (y[first] if box is None else box.image(x, y[first]))
    return y[first].where((gaps.norm(dim=1) < close[first])[:, None], x)


def _at_creases(mesh: Mesh, normals: Tensor) -> Tensor:
    """There the mean of the cells' normals is shorter than 1, and a sum must take it as it is."""
    totals = normals.new_zeros(len(normals), 2)
    for cells in mesh.blocks:
        element, m = ELEMENTS[cells.kind], mesh.dimension
        assert cells.signs is not None
        areas = across(element.middle_slopes[0].to(normals) @ cells.places[..., : m + 1])
        areas = (areas * cells.signs[:, None] * element.weights.sum().item() / element.nodes)[
            :, None
        ]
        along = (areas * normals[cells.indices, : m + 1]).sum(2)
        both = torch.stack([along, areas.norm(dim=2).expand_as(along)], 2)
        totals = totals.index_add(0, cells.indices.flatten(), both.flatten(0, 1))
    lengths = totals[:, :1] / totals[:, 1:].where(totals[:, 1:] > 0, 1)
    return normals * lengths.where((lengths < _CREASED) & (totals[:, 1:] > 0), 1)


def _function(
    description: Description,
    geometry: Geometry,
    u: Tensor,
    radius: float | None,
    sample: int | None,
) -> Function:
    own = description._replace(kernel=doubled(description.kernel))
    on_pairs = Plan(own, geometry._replace(box=None), "float32").on_pairs(torch.float64)
    u_y = in_precision(u.mT[:1, None, :1], torch.float64)

    def function(x: Tensor, y: Tensor, normals: Tensor | None) -> Tensor:
        both = (
            y
            if normals is None
            else torch.cat([y.movedim(2, 0), normals.expand_as(y).movedim(2, 0)]).movedim(0, 2)
        )
        k = on_pairs(x[None], both[None], None, u_y)
        k = k[(None,) * (4 - k.dim())].expand(-1, *y.shape[:2], *[-1] * max(1, k.dim() - 3))
        if radius is not None:
            k = k * ((x - y).norm(dim=2) <= radius)[(..., *[None] * (k.dim() - 3))]
        return k if sample is None else k[sample % len(k), None]

    return function


def _stencil(plan: Plan, values: Tensor) -> Stencil | None:
    """From a small grid that has one source of each class."""
    grid, box, device = plan.geometry.grid, plan.geometry.box, values.device
    if grid is None or grid.bounds is None or min(grid.shape) < CLASSES:
        return None
    axes, d = zip(grid.bounds, grid._rules, grid.shape, strict=True), len(grid.shape)
    steps = [(high - low) / cell_count(rule, n) for (low, high), rule, n in axes]
    reaches = tuple(int(RADII[d] * max(steps) / step) + 2 for step in steps)
    periodic = (False,) * d if box is None else tuple(period > 0 for period in box.periods)
    for rule, n, reach, wraps in zip(grid._rules, grid.shape, reaches, periodic, strict=True):
        if rule not in _EVEN_RULES or (wraps and (rule == "trapezoid" or n <= 2 * reach + 1)):
            return None
    if (form := gap_form(plan, values, torch.float64)) is None:
        return None

    def function(x: Tensor, y: Tensor, _: Tensor | None) -> Tensor:
        return form.at((x - y).unbind(2)).movedim((-2, -1), (1, 2))

    bounds = [
        (0, step * cell_count(rule, CLASSES)) for step, rule in zip(steps, grid._rules, strict=True)
    ]
    small = Grid((CLASSES,) * d, rule=grid._rules, bounds=bounds)
    y, weights = small._precise_points(device)[0], small.weights.to(device)
    counts = [CLASSES + 2 * reach for reach in reaches]
    numbers = torch.cartesian_prod(*[torch.arange(n, device=device) for n in counts]).view(-1, d)
    own, sizes = numbers - numbers.new_tensor(reaches), y.new_tensor(steps)
    x = y[0] + own * sizes
    is_node = ((own >= 0) & (own < CLASSES)).all(1)
    x[is_node] = y  # to the last digit
    mesh = mesh_of(small, 0, y, None, has_normals=False)
    problem = Problem(function, mesh, y, weights, None, None, torch.finfo(y.dtype).eps, False)
    (rows, columns, k, _), _ = corrections(problem, x, x, torch.ones_like(is_node))
    offsets, places = numbers[rows] - own[is_node][columns], columns
    for index, reach in zip(offsets.T, reaches, strict=True):
        places = places * (2 * reach + 1) + index.clamp(0, 2 * reach)
    size = math.prod(2 * reach + 1 for reach in reaches)
    table = summed_at(places, k, len(y) * size)
    table = in_precision(table.movedim(1, -1).unflatten(-1, (len(y), size)), values.dtype)
    weights = in_precision(weights, values.dtype)
    return Stencil(table, reaches, grid.shape, periodic, weights, *form[1:4])
