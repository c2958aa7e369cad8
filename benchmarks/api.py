"""The Python API beside the plain torch lines, timed within one process."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import plain
from benchmarks.cases import Case, Shapes
from benchmarks.files import close, random_fusion, random_tensors
from fusecli import aggregate_multiscale

Call = Callable[[Sequence[Tensor], plain.Masks], Tensor]
_LEAST_SECONDS = 0.1  # for one run, which repeats a quicker call


def _maximum(x: Tensor) -> Tensor:
    """The faster of torch's two in each direction. Where steps tie, `amax` would also share out the gradient."""
    return x.max(1).values if x.requires_grad else x.amax(1)


def _masked_average(x: Tensor, real: Tensor) -> Tensor:
    """The usual lines, which are faster than `masked_fill`, and let NaN through from the padding."""
    weights = real[..., None].to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1)


_MASKED_AVERAGE: tuple[Call, Call] = (
    lambda xs, masks: aggregate_multiscale(xs, "average", mask=masks),
    lambda xs, masks: torch.cat(list(map(_masked_average, xs, masks)), -1),
)
CALLS: dict[str, tuple[Call, Call]] = {
    "last": (lambda xs, _: aggregate_multiscale(xs), lambda xs, _: torch.cat([x[:, -1] for x in xs], -1)),
    "average": (
        lambda xs, _: aggregate_multiscale(xs, "average"),
        lambda xs, _: torch.cat([x.mean(1) for x in xs], -1),
    ),
    "average:mask": _MASKED_AVERAGE,
    "average:mask-float16": _MASKED_AVERAGE,
    "average:normalize": (
        lambda xs, _: aggregate_multiscale(xs, "average", normalize=True),
        lambda xs, _: functional.normalize(torch.cat([x.mean(1) for x in xs], -1)),
    ),
    "max": (lambda xs, _: aggregate_multiscale(xs, "max"), lambda xs, _: torch.cat(list(map(_maximum, xs)), -1)),
    "max:mask": (
        lambda xs, masks: aggregate_multiscale(xs, "max", mask=masks),
        lambda xs, masks: torch.cat(list(map(plain.POOL_MASKED["max"], xs, masks)), -1),
    ),
    "std": (lambda xs, _: aggregate_multiscale(xs, "std"), lambda xs, _: torch.cat([x.std(1) for x in xs], -1)),
    "none-normalize": (
        lambda xs, _: aggregate_multiscale(xs, "none", normalize=True),
        lambda xs, _: functional.normalize(torch.cat(xs, -1)),
    ),
    "flatten": (lambda xs, _: aggregate_multiscale(xs, "flatten"), lambda xs, _: torch.cat(xs, -1).flatten(1)),
}


def measure(case: Case, shapes: Shapes, seed: int, runs: int, device: str) -> tuple[float, float, bool]:
    """The best seconds for a call of fusecli and of the plain lines, and whether they agree.

    A backward case times both passes, and compares the first feature's gradient.
    """
    torch.manual_seed(seed)
    features, masks = plain.unpack(random_tensors(case.data, shapes), device)
    features = [x.to(getattr(torch, case.data.dtype)) for x in features]
    backward = case.command == "backward"
    leaves = [x.requires_grad_(backward) for x in features]
    if shapes.hidden:
        ours = random_fusion(case.data, shapes).to(device)
        theirs = plain.Fusion([x.shape[-1] for x in features], shapes.hidden).eval().to(device)
        theirs.load_state_dict(ours.state_dict())
        calls = (ours, lambda xs, masks: theirs(xs, masks)[0])
        wanted = [[*leaves, *module.parameters()] for module in (ours, theirs)]
    else:
        calls, wanted = CALLS[case.flags], [leaves, leaves]

    def both_passes(call: Call, inputs: Sequence[Tensor]) -> Tensor:
        result = call(features, masks)
        return torch.autograd.grad(result, inputs, torch.ones_like(result))[0]

    steps = [
        partial(both_passes, call, inputs) if backward else partial(call, features, masks)
        for call, inputs in zip(calls, wanted, strict=True)
    ]
    with torch.set_grad_enabled(backward):
        agreed = close(*(step() for step in steps))
        repeats = math.ceil(_LEAST_SECONDS / _seconds(steps[1], 1, device))
        times = [[_seconds(step, repeats, device) for step in steps] for _ in range(runs)]
    our_times, their_times = zip(*times, strict=True)
    return min(our_times), min(their_times), agreed


def _seconds(step: Callable[[], Tensor], repeats: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats
