"""A sum of tiles that backward computes again, with gradients for whatever they close over.

A checkpoint per tile would do, but each leaves a small graph behind. Those pin the freed
temporaries between them, so the process grows by about ten bytes per pair.
Here all tiles are one node. Its inputs are found by watching which tensors the tiles read.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..._common.checks import holds_without_waiting
from ..._common.nested import tensors_in, with_each
from ..dispatch.torch_state import is_transformed
from ..graphs import leaves_beside

Run = Callable[[slice], Tensor]

_CHANGED = (
    "in backward than it did in forward. Leave what it closes over unchanged until backward has "
    "run; in a loop, bind it as a default argument."
)


def recomputed_sum(
    run: Run,
    pieces: Sequence[slice],
    rows: int | None,
    device: torch.device,
    is_empty: Tensor | None = None,
) -> Tensor:
    """Joins run(piece) along axis 1 to `rows` rows. Without `rows`, it adds them.

    If `is_empty` is true, the tiles ran on meaningless arguments, and the gradients are 0.
    """
    if is_transformed():  # torch.func allows no recomputation
        results = [run(piece) for piece in pieces]
    elif torch.compiler.is_compiling():
        results = [_checkpointed(run, piece) for piece in pieces]
    else:
        tiles = _Tiles(run, pieces, rows, device, is_empty)
        if (out := tiles.forward()) is not None:
            return _Node.apply(tiles, [out], *tiles.inputs) if tiles.inputs else out
        results = [_checkpointed(run, piece) for piece in pieces]
    return sum(results[1:], results[0]) if rows is None else torch.cat(results, 1)


def _checkpointed(run: Run, piece: slice) -> Tensor:
    return checkpoint(run, piece, use_reentrant=False) if torch.is_grad_enabled() else run(piece)


class _Watcher(TorchFunctionMode):
    """Gives a tile an alias of each outside tensor that needs a gradient. Gradients stop at the
    aliases, so none counts twice if one such tensor was computed from another.
    """

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()
        self.read: dict[int, tuple[Tensor, Tensor]] = {}

    def _alias(self, t: Tensor) -> Tensor:
        if t.is_inference():  # which autograd cannot save
            return t.clone()
        if not t.requires_grad or id(t) in self.made:
            return t
        if id(t) not in self.read:
            with torch.enable_grad():
                self.read[id(t)] = (t, t.view_as(t))
            self.made.add(id(self.read[id(t)][1]))
        return self.read[id(t)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_each(Tensor, self._alias, (args, kwargs or {}))
        out = func(*args, **kwargs)
        self.made.update(map(id, tensors_in(out)))
        return out

    def saw_all(self, out: Tensor) -> bool:
        """Whether `out` depends on nothing else. TorchScript and custom Functions read unseen."""
        aliases = [alias for _, alias in self.read.values()]
        return all(id(leaf) in self.made for leaf in leaves_beside(out, aliases))


class _Tiles:
    first: Tensor  # the first piece's result

    def __init__(
        self,
        run: Run,
        pieces: Sequence[slice],
        rows: int | None,
        device: torch.device,
        is_empty: Tensor | None,
    ) -> None:
        self.run, self.pieces, self.rows, self.device = run, pieces, rows, device
        self.is_empty = is_empty
        self.inputs: list[Tensor] = []
        self.generators = [torch.random] + [torch.get_device_module(device)] * (
            device.type != "cpu"
        )
        self.states = self._random_states()

    def _random_states(self, wanted: Sequence[Tensor] = ()) -> list[Tensor]:
        """Gives the generators' states, and sets the `wanted` ones."""
        places: list[tuple[Any, ...]] = [(), (self.device,)]
        before = [
            g.get_rng_state(*place) for g, place in zip(self.generators, places, strict=False)
        ]
        for generator, state, place in zip(self.generators, wanted, places, strict=False):
            generator.set_rng_state(state, *place)
        return before

    def _part(self, t: Tensor, piece: slice) -> Tensor:
        return t if self.rows is None else t[:, piece]

    def forward(self) -> Tensor | None:
        """The sum without a graph, or None if its inputs cannot be told."""
        out, earlier = None, set()
        inputs: dict[int, Tensor] = {}
        for piece in self.pieces:
            watcher = _Watcher()
            if torch.is_grad_enabled():
                # This graph is dropped at once, so the caller's hooks must not store it.
                with saved_tensors_hooks(Tensor.detach, lambda t: t), watcher:
                    result = self.run(piece)
                if not watcher.saw_all(result):
                    return None
                result = result.detach()
            else:
                result = self.run(piece)
            earlier |= watcher.made
            read = [weakref.ref(t) for t, _ in watcher.read.values()]
            del watcher
            # A tensor that has died with the tile, or that an earlier one cached, is no input.
            for t in (reference() for reference in read):
                if t is None or id(t) in earlier:
                    return None
                inputs[id(t)] = t
            if out is None:
                self.first = result
                out = result.new_zeros(len(result), self.rows or result.shape[1], *result.shape[2:])
            self._part(out, piece).add_(result)
        self.inputs = list(inputs.values())
        return out

    def _is_unchanged(self, first: Tensor) -> Tensor | None:
        """Raises if the first piece now gives another result. On CUDA it gives the verdict."""
        change = (first - self.first).nan_to_num(0, 0, 0).norm()
        is_same = change <= 1e-3 * self.first.nan_to_num(0, 0, 0).norm()
        verdict = holds_without_waiting(is_same)
        if verdict is False:
            raise RuntimeError(f"the kernel gives other values {_CHANGED}")
        return None if verdict else is_same

    def _gradients(self, piece: slice, grad: Tensor, nested: bool) -> tuple[Tensor, dict[int, Any]]:
        """The piece's result, and its gradients by the ids of the tensors that it reads."""
        with (
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            _Watcher() as watcher,
        ):
            result = self.run(piece)
        aliases = [alias for _, alias in watcher.read.values()]
        grads: Sequence[Tensor | None] = [None] * len(aliases)
        if result.requires_grad and aliases:
            part = self._part(grad, piece)
            grads = torch.autograd.grad(
                result, aliases, part, create_graph=nested, allow_unused=True
            )
        return result.detach(), dict(zip(watcher.read, grads, strict=True))

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        totals: dict[int, Tensor | None] = {}
        current, nested = self._random_states(self.states), torch.is_grad_enabled()
        gradients = self._gradients
        if nested and len(self.pieces) > 1:  # or the graph for the next derivative keeps every pair
            gradients = partial(checkpoint, gradients, use_reentrant=False)
        is_same = None
        try:
            for piece in self.pieces:
                result, grads = gradients(piece, grad, nested)
                if piece is self.pieces[0]:
                    is_same = self._is_unchanged(result)
                for key, one in grads.items():
                    total = totals.get(key)
                    totals[key] = one if total is None else total if one is None else total + one
        finally:
            self._random_states(current)
        if totals.keys() != {id(t) for t in self.inputs}:
            raise RuntimeError(f"the kernel reads other tensors {_CHANGED}")
        found = [totals[id(t)] for t in self.inputs]
        if is_same is not None:
            found = [g if g is None else g.where(is_same.to(g.device), torch.nan) for g in found]
        if self.is_empty is None:
            return found
        return [g if g is None else g.masked_fill(self.is_empty.to(g.device), 0) for g in found]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, out: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(*inputs)
        return out[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one has changed in place
        return None, None, *ctx.tiles.backward(grad)
