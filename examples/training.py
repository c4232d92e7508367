"""The training loop that the examples share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm import trange


def schedule_of(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """A rate that rises briefly and then falls to 0."""
    return LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))


def train(model: nn.Module, loss_of: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = schedule_of(optimizer, steps)
    for step in (bar := trange(steps, desc="training", leave=False)):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
