"""The training loop that the examples share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange


def train(model: nn.Module, loss_of: Callable[[], Tensor], steps: int, rate: float) -> None:
    """AdamW, with a rate that rises briefly and then falls to 0."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps)
    )
    for step in (bar := trange(steps, desc="training", leave=False)):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
