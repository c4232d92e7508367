"""A kernel that is normalised over its sources."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._common.user_code import call_on_copies
from .description import Description
from .kernel import Kernel, check_callable, with_features


class Softmax(Kernel):
    """out(x) = sum_j w_j exp(s_j) u(y_j) / sum_j w_j exp(s_j), for s_j = score(x, y_j).

    It is a weighted mean of u at any scale of the scores, and 0 at a query without sources. Called
    on pairs, it gives the score.

    Args:
        score: a function whose arguments broadcast, with features last. It gives one number for
            each pair, or one for each channel; -inf leaves a pair out. Or a positive kernel, whose
            logarithm is then the score, which is Nadaraya and Watson's regression.

    >>> kernel, line = fh.kernels.Softmax(fh.kernels.Gaussian(0.01)), fh.Grid(2, rule="left")
    >>> far = fh.Points(torch.tensor([[5.0]]), torch.ones(1))
    >>> fh.kernel_integral(kernel, torch.tensor([[[2.0, 3.0]]]), line, query=far)
    tensor([[[3.]]])
    """

    def __init__(self, score: Kernel | Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        check_callable("score", score, "score(x, y)")
        if isinstance(score, Kernel):
            own = score._describe()
            if not own.is_linear or own.ties_sources or own.reads_normals or own.network:
                raise TypeError(
                    f"score is this {type(score).__name__}, but of fh.kernels it takes only one "
                    "that is a positive number for each pair. Pass a function score(x, y)."
                )
        self.score = score

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        if isinstance(self.score, Kernel):
            return self.score._log_value(x, y)
        return with_features(call_on_copies(self.score, x, y), x)

    def _describe(self) -> Description:
        return Description(self, is_score=True)


def check_not_score(description: Description, owner: Kernel) -> None:
    """For a kernel that would take the score for a value."""
    if description.is_score:
        raise ValueError(
            f"this {type(owner).__name__} needs its kernel's value on single pairs, which Softmax "
            "does not have. Combine the scores, or the results of kernel_integral."
        )
