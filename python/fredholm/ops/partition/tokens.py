"""Softmax attention among the slices' tokens. They are few, so it runs in plain torch."""

from torch import Tensor, cat, stack

_EMPTY = 1e-7  # of the volume, which is added to each slice's mass


class TokenAttention:
    """From `pool`'s sums to `tokens`, which are (batch, heads, slices, width).

    Args:
        bias: of the values, (heads × width,). A mean keeps it, so it is added only here.
        weight: (3 width, width), for the queries, the keys and the values.
        modulation: (batch, 2, heads × width), the tokens' scale less 1 and their shift.
    """

    def __init__(
        self, sums: Tensor, bias: Tensor, weight: Tensor, modulation: Tensor | None = None
    ) -> None:
        heads, width, masses = sums.shape[1], weight.shape[1], sums[..., -1:]
        guarded = masses + _EMPTY * masses.sum(2, keepdim=True)
        self._masses, self._weight, self._scale = guarded.where(guarded > 0, 1), weight, width**-0.5
        self._means = sums[..., :-1] / self._masses
        self._input = self._means + bias.view(heads, 1, width)
        self._queries, self._keys, self._values = (self._input @ weight.T).chunk(3, 3)
        self._shares = (self._queries @ self._keys.mT * self._scale).softmax(3)
        self.tokens = self._plain = self._shares @ self._values
        self._gain = None
        if modulation is not None:
            scale, shift = modulation.unflatten(2, (heads, 1, width)).unbind(1)
            self._gain = 1 + scale
            self.tokens = shift.addcmul(self._plain, self._gain)

    def pulled_back(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the arguments, for an op's backward, which has no autograd."""
        of_modulation = grad.new_empty(0)
        if self._gain is not None:
            of_modulation = stack([grad * self._plain, grad], 1).sum(3).flatten(2)
            grad = grad * self._gain
        slopes = grad @ self._values.mT - (grad * self._plain).sum(3, keepdim=True)
        of_logits = slopes.mul_(self._shares).mul_(self._scale)
        of_all = cat(
            [of_logits @ self._keys, of_logits.mT @ self._queries, self._shares.mT @ grad], 3
        )
        of_input = of_all @ self._weight
        of_sums = of_input / self._masses
        of_masses = -(of_sums * self._means).sum(3, keepdim=True)
        return (
            cat([of_sums, of_masses + _EMPTY * of_masses.sum(2, keepdim=True)], 3),
            of_input.sum((0, 2)).flatten(),
            of_all.flatten(0, 2).T @ self._input.flatten(0, 2),
            of_modulation,
        )
