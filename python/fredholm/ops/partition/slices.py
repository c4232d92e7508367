"""A learned partition of unity: pooling points into tokens, and blending tokens back.

Each head shares a point among its slices by s = softmax(matrix (key, 1)). Both ops compute those
shares as they go, and so does backward. Nothing of the size points × heads × slices is stored.

    pool:   sums[g] = sum_j w_j s_jg (value_j, 1)        spread:   out_j = sum_g s_jg tokens[g]

Keys and values are (batch, heads, width, points), and `matrix` is (heads, slices, width + 1). Both
ops and their gradients are derivatives of one form, which csrc/partition/slices_args.h defines.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Op, Shape, define, expect
from ..products import chunks, factor_dtype, long_product, product


class _Form(NamedTuple):
    keys: Tensor
    matrix: Tensor
    values: Tensor | None
    weights: Tensor | None  # (1 or batch, points)
    tokens: Tensor | None  # (batch, heads, slices, width + 1)
    precision: str

    @property
    def value_width(self) -> int:
        if self.values is not None:
            return self.values.shape[2]
        assert self.tokens is not None
        return self.tokens.shape[3] - 1

    def at(self, samples: slice, points: slice) -> "_Form":
        def own(t: Tensor | None, index: Any) -> Any:
            return None if t is None else t[index]

        meshes = samples if self.weights is not None and len(self.weights) > 1 else slice(None)
        return self._replace(
            keys=self.keys[samples, ..., points],
            values=own(self.values, (samples, ..., points)),
            weights=own(self.weights, (meshes, points)),
            tokens=own(self.tokens, samples),
        )


class _Derivatives(NamedTuple):
    """Flags, shapes or tensors. The matrix's and the weights' are for each sample and head."""

    tokens: Any = None
    values: Any = None
    keys: Any = None
    matrix: Any = None
    weights: Any = None


Evaluation = Callable[[_Form, _Derivatives], _Derivatives | None]
Parse = Callable[..., tuple[_Form, _Derivatives]]  # from an op's arguments


def _shapes(form: _Form) -> _Derivatives:
    keys, matrix = form.keys, form.matrix
    check_precision(form.precision)
    if keys.dim() != 4 or matrix.dim() != 3:
        raise ValueError(
            f"keys has shape {tuple(keys.shape)} and matrix {tuple(matrix.shape)}, not (batch, "
            "heads, width, points) and (heads, slices, width + 1)."
        )
    if any(t is not None and t.dim() != 4 for t in (form.values, form.tokens)):
        raise ValueError("values and tokens must have shapes of four axes.")
    (batch, heads, width, points), slices = keys.shape, matrix.shape[1]
    shapes = _Derivatives(
        tokens=(batch, heads, slices, form.value_width + 1),
        values=(batch, heads, form.value_width, points),
        keys=tuple(keys.shape),
        matrix=(batch, heads, slices, width + 1),
        weights=(batch, heads, points),
    )
    expect("matrix", matrix, shapes.matrix[1:])
    for name, t in (("values", form.values), ("tokens", form.tokens)):
        if t is not None:
            expect(name, t, getattr(shapes, name))
    if form.weights is not None:
        expect("weights", form.weights, (1 if len(form.weights) == 1 else batch, points))
    return shapes


def _allocated(form: _Form, wanted: _Derivatives, allocate: Callable[..., Tensor]) -> _Derivatives:
    each = zip(_shapes(form), wanted, strict=True)
    return _Derivatives(*[allocate(shape) if is_wanted else None for shape, is_wanted in each])


def _native(form: _Form, wanted: _Derivatives) -> _Derivatives | None:
    keys, (batch, heads, width, points) = form.keys, form.keys.shape
    sizes = (form.matrix.shape[1], width, form.value_width)
    if backend.name_for(keys) == "cuda" and not backend.module.cuda_slices_fit(
        max(0, keys.get_device()), *sizes, keys.element_size()
    ):
        return None
    out = _allocated(form, wanted, keys.new_empty)
    given = (keys, form.values, form.weights, form.matrix, form.tokens)
    arrays = [None if t is None else t.contiguous() for t in given]
    meshes = 1 if form.weights is None else len(form.weights)
    fields = (*arrays, *out, batch, meshes, points, heads, *sizes)
    backend.call("slices", keys, fields, precision=backend.precision_for(keys, form.precision))
    return out


def _derivatives(
    form: _Form,
    wanted: _Derivatives,
    times: Callable[..., Tensor],
    over_points: Callable[..., Tensor],
) -> _Derivatives:
    """In plain torch. `times` is a matrix product, and `over_points` is times(a, b.mT)."""
    keys = pad(form.keys, (0, 0, 0, 1), value=1)
    matrix = form.matrix.expand(keys.shape[0], -1, -1, -1)
    shares = times(matrix, keys).softmax(2)
    weighted = shares if form.weights is None else shares * form.weights[:, None, None]
    values = None if form.values is None else pad(form.values, (0, 0, 0, 1), value=1)
    out = _Derivatives(tokens=over_points(weighted, values) if wanted.tokens else None)
    if wanted.values:
        assert form.tokens is not None
        out = out._replace(values=times(form.tokens[..., :-1].mT, weighted))
    if not wanted.keys:
        return out
    slopes = times(form.tokens, values)
    means = (shares * slopes).sum(2)
    of_logits = weighted * (slopes - means[:, :, None])
    return out._replace(
        keys=times(matrix[..., :-1].mT, of_logits),
        matrix=over_points(of_logits, keys),
        weights=means if wanted.weights else None,
    )


def _reference(form: _Form, wanted: _Derivatives) -> _Derivatives:
    return _derivatives(form, wanted, torch.matmul, lambda a, b: a @ b.mT)


def _matmul(form: _Form, wanted: _Derivatives) -> _Derivatives:
    """The twin on a chunk of points at a time."""
    (batch, heads, _, points), dtype = form.keys.shape, factor_dtype(form.keys, form.precision)

    def by_head(multiply: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
        return multiply(a.flatten(0, 1).to(dtype), b.flatten(0, 1).to(dtype)).unflatten(
            0, a.shape[:2]
        )

    products = (functools.partial(by_head, product), functools.partial(by_head, long_product))
    out, each = _allocated(form, wanted, form.keys.new_zeros), 2 * heads * form.matrix.shape[1]
    for samples in chunks(batch, each * points, form.keys):
        for piece in chunks(points, each, form.keys):
            found = _derivatives(form.at(samples, piece), wanted, *products)
            for name, whole, part in zip(out._fields, out, found, strict=True):
                if whole is not None and name in ("tokens", "matrix"):
                    whole[samples] += part
                elif whole is not None:
                    whole[samples, ..., piece] = part
    return out


def _choice(
    name: str, parse: Parse, pick: Callable[[_Derivatives, Any], Any], probe: Probe
) -> Choice:
    """pick(derivatives, a maker of zeros) gives the op's results."""

    def run(evaluate: Evaluation, *args: Any) -> Any:
        found = evaluate(*parse(*args))
        return None if found is None else pick(found, args[0].new_zeros)

    paths = {"native": functools.partial(run, _native), "matmul": functools.partial(run, _matmul)}
    return Choice(name, functools.partial(run, _reference), paths, probe)


def _window(form: _Form) -> _Form:
    batch, heads, _, points = form.keys.shape
    each = heads * form.matrix.shape[1]
    return form.at(slice(fitting(batch, each * points)), slice(fitting(points, each)))


def _parse_pool(*args: Any) -> tuple[_Form, _Derivatives]:
    keys, matrix, values, weights, precision = args
    return _Form(keys, matrix, values, weights, None, precision), _Derivatives(tokens=True)


def _parse_spread(*args: Any) -> tuple[_Form, _Derivatives]:
    keys, matrix, tokens, precision = args
    return _Form(keys, matrix, None, None, pad(tokens, (0, 1)), precision), _Derivatives(
        values=True
    )


def _parse_backward(*args: Any) -> tuple[_Form, _Derivatives]:
    """With weights it serves `pool`, and without them `spread`."""
    *tensors, need_weights, precision = args
    form = _Form._make((*tensors, precision))
    if form.weights is None:
        return form, _Derivatives(tokens=True, keys=True, matrix=True)
    return form, _Derivatives(values=True, keys=True, matrix=True, weights=need_weights)


def _backward_shapes(*args: Any) -> list[Shape]:
    form, wanted = _parse_backward(*args)
    return [shape if own else (0,) for shape, own in zip(_shapes(form), wanted, strict=True)]


def _pool_vjp(needs: Needs, grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    form = _parse_pool(*args)[0]
    need_weights = needs.weights
    assert form.weights is not None
    of = _Derivatives(*_backward(*form[:4], grad, need_weights, form.precision))
    of_weights = of.weights.sum(1).sum_to_size(form.weights.shape) if need_weights else None
    return of.keys, of.matrix.sum(0), of.values, of_weights


def _spread_vjp(needs: Needs, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    form, need_weights = _parse_spread(*args)[0]._replace(values=grad), False
    of = _Derivatives(*_backward(*form[:5], need_weights, form.precision))
    return of.keys, of.matrix.sum(0), of.tokens[..., :-1]


def _cut_pool(*args: Any) -> tuple[Any, ...]:
    form = _window(_parse_pool(*args)[0])
    return (*form[:4], form.precision)


def _cut_spread(keys: Tensor, matrix: Tensor, tokens: Tensor, precision: str) -> tuple[Any, ...]:
    form = _window(_Form(keys, matrix, None, None, tokens, precision))
    return form.keys, matrix, form.tokens, precision


def _cut_backward(*args: Any) -> tuple[Any, ...]:
    return (*_window(_parse_backward(*args)[0])[:5], *args[5:])


pool: Op = define(
    "pool(Tensor keys, Tensor matrix, Tensor values, Tensor weights, str precision) -> Tensor",
    shapes=lambda *args: _shapes(_parse_pool(*args)[0]).tokens,
    compute=_choice(
        "pool", _parse_pool, lambda found, _: found.tokens, Probe(_cut_pool, data=(2,))
    ),
    vjp=_pool_vjp,
)
spread: Op = define(
    "spread(Tensor keys, Tensor matrix, Tensor tokens, str precision) -> Tensor",
    shapes=lambda *args: _shapes(_parse_spread(*args)[0]).values,
    compute=_choice(
        "spread", _parse_spread, lambda found, _: found.values, Probe(_cut_spread, data=(2,))
    ),
    vjp=_spread_vjp,
    batched=(0, 2),
)
_backward: Op = define(
    "slices_backward(Tensor keys, Tensor matrix, Tensor values, Tensor? weights, Tensor tokens, "
    "bool need_weights, str precision) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    compute=_choice(
        "slices_backward",
        _parse_backward,
        lambda found, zeros: tuple(zeros(0) if t is None else t for t in found),
        # A new model's tokens are nearly equal, and the keys' gradient then cancels.
        Probe(_cut_backward, data=(2, 4)),
    ),
)
