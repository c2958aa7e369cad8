"""AdamW by torch's function for it. Its optimizer class imports torch's compiler, which takes over a second."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamW:
    """With the defaults of `torch.optim.AdamW`."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self._learning_rate = learning_rate
        self._states = [
            (one, torch.zeros_like(one), torch.zeros_like(one), torch.zeros((), device=one.device))
            for one in parameters
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Uses the gradients up."""
        used = [(one, one.grad, *state) for one, *state in self._states if one.grad is not None]
        parameters, gradients, means, mean_squares, steps = map(list, zip(*used, strict=True))
        adamw(
            parameters,
            gradients,
            means,
            mean_squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._learning_rate,
            weight_decay=0.01,
            eps=1e-8,
            maximize=False,
        )
        for one in parameters:
            one.grad = None
