"""The sums that a back end may replace: on a GPU, torch's order follows the stack's size."""

import torch
from torch import Tensor


class Reductions:
    """Sums and running sums in torch."""

    def sum(self, values: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return values.sum(dim=dim, keepdim=keepdim)

    def accumulate(self, values: Tensor, decays: Tensor, backwards: bool = False) -> Tensor:
        """A discounted running sum, as for returns: out[t] = values[t] + decays[t] out[t - 1].

        `backwards` takes out[t + 1] instead. All are [runs, T, columns].
        """
        return self.accumulate_from(torch.zeros_like(values[:, 0]), values, decays, backwards)

    def accumulate_from(
        self, total: Tensor, values: Tensor, decays: Tensor, backwards: bool
    ) -> Tensor:
        """As `accumulate`, going on from the `total` [runs, columns] of the steps before these."""
        order, totals = slice(None, None, -1 if backwards else 1), []
        for value, decay in zip(values.unbind(1)[order], decays.unbind(1)[order], strict=True):
            total = value + decay * total
            totals.append(total)
        return torch.stack(totals[order], dim=1)


IN_TORCH = Reductions()
