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
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect
from ..pointwise.products import chunks, factor_dtype, long_product, product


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


class _Pool(NamedTuple):
    keys: Tensor
    matrix: Tensor
    values: Tensor
    weights: Tensor
    precision: str

    def posed(self) -> tuple[_Form, _Derivatives]:
        """The form, and which of its derivatives the op gives."""
        return _Form(*self[:4], None, self.precision), _Derivatives(tokens=True)


class _Spread(NamedTuple):
    keys: Tensor
    matrix: Tensor
    tokens: Tensor  # without the last column
    precision: str

    def posed(self) -> tuple[_Form, _Derivatives]:
        form = _Form(self.keys, self.matrix, None, None, pad(self.tokens, (0, 1)), self.precision)
        return form, _Derivatives(values=True)


class _Backward(NamedTuple):
    """With weights it serves `pool`, and without them `spread`."""

    keys: Tensor
    matrix: Tensor
    values: Tensor
    weights: Tensor | None
    tokens: Tensor
    need_weights: bool
    precision: str

    def posed(self) -> tuple[_Form, _Derivatives]:
        form = _Form(*self[:5], self.precision)
        if self.weights is None:
            return form, _Derivatives(tokens=True, keys=True, matrix=True)
        return form, _Derivatives(values=True, keys=True, matrix=True, weights=self.need_weights)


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


def _cut(a: Any) -> Any:
    form = _Form._make([getattr(a, name, None) for name in _Form._fields])
    (batch, heads, _, points), slices = form.keys.shape, form.matrix.shape[1]
    each = heads * slices
    some = form.at(slice(fitting(batch, each * points)), slice(fitting(points, each)))
    return a._replace(**{name: t for name, t in some._asdict().items() if name in a._fields})


def _choice(name: str, pick: Callable[[_Derivatives, Any], Any], *data: str) -> Choice[Any]:
    """pick(derivatives, a maker of zeros) gives the op's results."""

    def run(evaluate: Evaluation, a: _Pool | _Spread | _Backward) -> Any:
        found = evaluate(*a.posed())
        return None if found is None else pick(found, a.keys.new_zeros)

    paths = {"native": functools.partial(run, _native), "matmul": functools.partial(run, _matmul)}
    return Choice(name, functools.partial(run, _reference), paths, Probe(_cut, data))


def _backward_shapes(b: _Backward) -> list[Shape]:
    form, wanted = b.posed()
    return [shape if own else (0,) for shape, own in zip(_shapes(form), wanted, strict=True)]


def _pool_vjp(a: _Pool, needs: Needs, grad: Tensor) -> Gradients:
    of = _Derivatives(*_backward(*a[:4], grad, needs.weights, a.precision))
    of_weights = of.weights.sum(1).sum_to_size(a.weights.shape) if needs.weights else None
    return {"keys": of.keys, "matrix": of.matrix.sum(0), "values": of.values, "weights": of_weights}


def _spread_vjp(a: _Spread, needs: Needs, grad: Tensor) -> Gradients:
    tensors = (a.keys, a.matrix, grad, None, pad(a.tokens, (0, 1)))
    of = _Derivatives(*_backward(*tensors, need_weights=False, precision=a.precision))
    return {"keys": of.keys, "matrix": of.matrix.sum(0), "tokens": of.tokens[..., :-1]}


pool = define(
    "pool",
    _Pool,
    shapes=lambda a: _shapes(a.posed()[0]).tokens,
    compute=_choice("pool", lambda found, _: found.tokens, "values"),
    vjp=_pool_vjp,
)
spread = define(
    "spread",
    _Spread,
    shapes=lambda a: _shapes(a.posed()[0]).values,
    compute=_choice("spread", lambda found, _: found.values, "tokens"),
    vjp=_spread_vjp,
    batched=("keys", "tokens"),
)
_backward = define(
    "slices_backward",
    _Backward,
    outputs=len(_Derivatives._fields),
    shapes=_backward_shapes,
    compute=_choice(
        "slices_backward",
        lambda found, zeros: tuple(zeros(0) if t is None else t for t in found),
        "values",
        "tokens",  # a new model's are nearly equal, and the keys' gradient then cancels
    ),
)
