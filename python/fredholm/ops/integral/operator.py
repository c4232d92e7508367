"""`IntegralOperator`: a kernel that is bound to its points."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_count, real_part, widened
from ..._common.module import Module
from ...domains import Domain, Points
from ...domains.domain import check_domain, check_function, check_same_space
from ...kernels.kernel import Kernel, check_kernel
from ..dispatch import paths
from ..dispatch.precision import without_autocast
from ..frozen import frozen, frozen_domain
from ..modules import doubled, snapshot
from .adjoint import adjoint
from .binding import Binding
from .entry import integral
from .geometry import Reach
from .matrices import flat_matrix, implied, kernel_matrix, zero_function
from .neighbors import Neighbors
from .options import checked_reach, checked_tolerance
from .searching import Periodic

_MOST_ENTRIES = 1 << 30


class IntegralOperator(Module):
    """`fh.kernel_integral` with all its arguments but u. It sets up once for the same points.

    It is a module that holds its `kernel`, and `to` moves its points too. Each call reads the
    kernel afresh, with whatever that closes over, and notices if the points have moved.

    Args:
        query, radius, causal, neighbors, tol, skip_self, reduce, periodic, singular: as in
            `fh.kernel_integral`.

    A call takes `u_query` and `edge_values` as that does.

    >>> kernel, grid = fh.kernels.Linear(lambda x, y: x * y), fh.Grid(3, rule="simpson")
    >>> op = fh.IntegralOperator(kernel, grid)
    >>> op(torch.ones(1, 1, 3))
    tensor([[[0.0000, 0.2500, 0.5000]]])
    >>> op.matrix().sum(1)
    tensor([0.0000, 0.2500, 0.5000], dtype=torch.float64)
    """

    domain: Domain
    query: Domain
    _latest: tuple[torch.Size, torch.dtype, torch.device] | None = None  # of u
    _edge_features: int | None = None  # in that call

    def __init__(
        self,
        kernel: Kernel,
        domain: Domain,
        *,
        query: Domain | None = None,
        radius: float | None = None,
        causal: bool | str = False,
        neighbors: Neighbors | None = None,
        tol: float | None = None,
        skip_self: bool = False,
        reduce: str = "sum",
        periodic: Periodic = False,
        singular: bool = False,
    ) -> None:
        super().__init__()
        check_kernel(kernel)
        check_domain("domain", domain, sharded=True)
        query = domain if query is None else query
        check_same_space(domain, query, sharded=True)
        self._reach = checked_reach(
            causal, radius, neighbors, skip_self, None, periodic, reduce, singular
        )
        self._tolerance = checked_tolerance(tol)
        self.kernel = kernel
        vars(self).update(domain=domain, query=query, radius=self._reach.radius, causal=causal)
        vars(self).update(singular=singular)
        vars(self).update(
            tol=tol, skip_self=skip_self, reduce=reduce, periodic=self._reach.periodic
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("domain", "query", "tol", *Reach._fields):
            raise AttributeError(f"cannot set {name}: it is bound. Build a new IntegralOperator.")
        super().__setattr__(name, value)

    def forward(
        self, u: Tensor, u_query: Tensor | None = None, edge_values: Tensor | None = None
    ) -> Tensor:
        out = integral(self.kernel, u, u_query, self._binding(), self._tolerance, edge_values)
        if not torch.compiler.is_compiling():
            vars(self)["_latest"] = (u.shape, u.dtype, u.device)
            vars(self)["_edge_features"] = None if edge_values is None else edge_values.shape[1]
        return out

    def adjoint(self, v: Tensor, *, channels: int | None = None) -> Tensor:
        """From the query to the domain, so that the integrals of conj(v) op(u) and of
        conj(op.adjoint(v)) u are equal. The kernel must be linear.

        Args:
            channels: as in `matrix`.
        """
        self._check_linear("adjoint")
        if isinstance(v, Tensor) and tuple(v.shape[2:]) != self.query.shape:
            raise ValueError(
                f"v has shape {tuple(v.shape)}, but the query has shape {self.query.shape}. Pass a "
                "function like the operator's result."
            )
        check_function(real_part(v), self.query, "v")
        check_domain("domain", self.domain)
        self.domain._check_serves(v, "v", "domain")
        return adjoint(self.kernel, v, self._binding(), self._tolerance, self._channels(channels))

    def matrix(self, dtype: torch.dtype | None = None, *, channels: int | None = None) -> Tensor:
        """The matrix of a linear kernel with the quadrature weights, which is always exact.

        For a kernel that is one number per pair it is (queries, points), and acts on each channel.
        For any other it acts on `u.flatten(1)`. A batch axis comes first if the samples differ.

        Args:
            dtype: by default that of the kernel's parameters, or else of the domain's points.
            channels: those of u, where the kernel leaves them open: a vector also takes one
                channel, and a network's matrix may have any shape. By default they are those of
                the latest call, or else as many as the result has.
        """
        self._check_linear("matrix")
        if dtype not in (None, torch.float32, torch.float64):
            raise TypeError(f"dtype is {dtype!r}, but it must be torch.float32 or torch.float64.")
        for name, side in (("domain", self.domain), ("query", self.query)):
            check_domain(name, side)
        kernel, u = self._with_zeros(dtype, self._channels(channels))
        shape = (len(u), u.shape[1] * math.prod(self.query.shape), u[0].numel())
        if math.prod(shape) > _MOST_ENTRIES:
            raise ValueError(
                f"the matrix would have about the shape {shape[len(u) == 1 :]}, more than 2**30 "
                "numbers. Call the operator instead, which stores nothing for each pair."
            )
        domain, query = self.domain, self.query
        if torch.is_grad_enabled():  # backward evaluates a large matrix again
            kernel, domain = frozen(kernel), frozen_domain(domain)
            query = domain if query is self.domain else frozen_domain(query)
        with without_autocast(u.device):
            plan = Binding(domain, query, self._reach).plan(kernel, u)
            return flat_matrix(kernel_matrix(plan, u.flatten(2)), u.shape[1]).squeeze(0)

    @property
    def path(self) -> str:
        """How a call like the latest one is summed: dense, native, formula, attention, fft,
        multipole or tiled. Its `.reason` says why a function is not fused, or why `tol` does not
        apply.
        """
        binding = self._binding()._replace(domain=self.domain._own(), query=self.query._own())
        if self._latest is None:
            kernel, u = self._with_zeros(None, None)
        else:
            shape, dtype, device = self._latest
            kernel, u = self.kernel, widened(torch.zeros(shape, dtype=dtype, device=device))
        at_queries = u.new_zeros(*u.shape[:2], math.prod(binding.query.shape))
        edge_values, neighbors = None, self._reach.neighbors
        if neighbors is not None and self._edge_features is not None:
            edge_values = (
                real_part(u).new_zeros(()).expand(1, len(neighbors.indices), self._edge_features)
            )
        with without_autocast(u.device), paths.unrecorded():
            plan = binding.ready(kernel, real_part(u), self._tolerance, "float32", edge_values)
            course = plan.course(u.flatten(2), at_queries)
        return paths.explained(course.path, course.reason or plan.why_exact)

    def extra_repr(self) -> str:
        given: dict[str, Any] = {"query": None if self.query is self.domain else self.query}
        given |= self._reach._asdict() | {"tol": self._tolerance and self._tolerance.tol}
        options = [f"{name}={value!r}" for name, value in given.items() if value and value != "sum"]
        return ", ".join([repr(self.domain), *options])

    def _meaning(self) -> dict[str, Any]:
        return {
            name: getattr(self._reach, name)
            for name in ("radius", "causal", "skip_self", "periodic", "reduce", "singular")
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The points follow to another device, but keep their precision."""
        here = [*self.domain._leaves(), *self.query._leaves(), torch.empty(0)][0].device
        if (there := fn(torch.empty(0, device=here)).device) != here:
            is_shared, neighbors = self.query is self.domain, self._reach.neighbors
            domain, query = (
                side.to(there) if isinstance(side, Points) else side
                for side in (self.domain, self.query)
            )
            vars(self).update(domain=domain, query=domain if is_shared else query)
            self._reach = self._reach._replace(neighbors=neighbors and neighbors.to(there))
        if self._latest is not None:
            like = fn(torch.empty(0, dtype=self._latest[1], device=self._latest[2]))
            self._latest = (self._latest[0], like.dtype, like.device)
        return super()._apply(fn, recurse)

    def _binding(self) -> Binding:
        return Binding(self.domain, self.query, self._reach, self, trusts_versions=True)

    def _channels(self, given: int | None) -> int | None:
        if given is not None:
            return check_count("channels", given)
        return None if self._latest is None else self._latest[0][1]

    def _check_linear(self, name: str) -> None:
        if self._reach.reduce not in ("sum", "mean") or self.kernel._describe().reads_edges:
            raise ValueError(
                f"reduce is {self._reach.reduce!r}, or the kernel reads edge_values, but the "
                f"{name} is that of a sum or a mean of u alone. Use torch.func.vjp or jacrev."
            )
        if not self.kernel._is_linear:
            raise ValueError(
                f"kernel is this {type(self.kernel).__name__}, which is not linear in u, so it has "
                f"no {name}. For its derivative at some u, use torch.func.vjp or jacrev."
            )

    def _with_zeros(self, dtype: torch.dtype | None, channels: int | None) -> tuple[Kernel, Tensor]:
        """The kernel, and a function that suits it."""
        sides = (self.domain._own(), self.query._own())
        like = implied(self.kernel, *sides)
        kernel, own, like = self.kernel, like.dtype, like if dtype is None else like.to(dtype)
        if like.dtype != torch.float64:
            kernel = snapshot(kernel, _in_single)
        elif own != torch.float64 or sides[0]._is_fixed:  # its function may be written for single
            kernel = doubled(kernel)
        if not kernel._is_linear:
            channels = getattr(kernel, "in_channels", 1)
            return kernel, like.new_zeros(sides[0]._meshes(), channels, *sides[0].shape)
        return kernel, zero_function(kernel, *sides, like, channels)


def _in_single(t: Tensor) -> Tensor:
    return t.float() if t.dtype == torch.float64 else t
