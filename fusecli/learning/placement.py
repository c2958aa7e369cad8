"""Training on the device that is predicted to finish first, and on the next if that one fails."""

from collections.abc import Callable

import torch

from fusecli.backends.choice import Placement, Work
from fusecli.backends.torch_backend import device_errors, start_device
from fusecli.base.errors import DeviceError
from fusecli.fusion.shortcuts.strategy import Strategy, cost
from fusecli.learning.examples import Examples
from fusecli.learning.loop import Score, Trained, Trainer
from fusecli.learning.settings import Settings

# A training step is three passes' worth of products, and torch runs small batches at half of BLAS's rate.
_TRAINING_COST = 6


def train(
    examples: Examples,
    settings: Settings,
    placement: Placement,
    threads: int,
    progress: Callable[[float, Score | None], None],
) -> Trained:
    def train_on(name: str) -> Trained:
        with device_errors(device := start_device(name)):
            return Trainer(examples, settings, device).fit(progress)

    torch.set_num_threads(threads)
    sizes, fewest_epochs = examples.sizes(settings.start), min(settings.epochs, settings.patience)
    flops = 2 * _TRAINING_COST * fewest_epochs * cost(Strategy((False,) * len(sizes.widths)), sizes)
    steps = fewest_epochs * len(examples.targets) // settings.batch_size
    *preferred, last_resort = (device for _, device in placement.candidates(Work(flops, 0, steps), threads))
    for device in preferred:
        try:
            return train_on(device)
        except DeviceError:
            continue
    return train_on(last_resort)
