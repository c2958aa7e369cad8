"""Sums over runs of steps in torch, which copy no padding on the way forward or back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fusecli.base.slicing import cut_by_cost, indices_of, starts_of

# A bag's steps are added one after another, so rounding grows with their number. Longer sums have two levels.
_STEPS_PER_BAG = 256
WIDENED_AT_ONCE = 1 << 18  # elements


def beside(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device)


def copies_are_slow(values: Tensor) -> bool:
    """Large ones, which need fresh memory. A GPU's memory is pooled, and torch.compile does without most copies."""
    return values.is_cpu and not torch.compiler.is_compiling()


def sum_runs(values: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
    """(steps, width) -> (runs, width), at least in float32. No step may be in two runs."""
    return (_SumWithGradient.apply if values.requires_grad else _sum)(values, starts, counts)


class _SumWithGradient(torch.autograd.Function):
    """Autograd's own way back would make several arrays as large as the steps, where this makes one."""

    @staticmethod
    def forward(values: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
        return _sum(values, starts, counts)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        values, context.starts, context.counts = inputs
        context.steps, context.dtype = len(values), values.dtype

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        runs = len(context.counts)
        run_of_step = np.full(context.steps, runs)  # padding takes the zeros after the last run
        run_of_step[indices_of(context.starts, context.counts)] = np.repeat(np.arange(runs), context.counts)
        with_zeros = functional.pad(gradient, (0, 0, 0, 1)).to(context.dtype)
        return with_zeros.index_select(0, beside(run_of_step, gradient)), None, None

    generate_vmap_rule = True


def _sum(values: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
    if values.itemsize < 4:
        return _sum_widened(values, starts, counts)
    steps = indices_of(starts, counts)
    if counts.max(initial=0) <= _STEPS_PER_BAG:
        return _sum_bags(values, steps, starts_of(counts))
    bags = -(-counts // _STEPS_PER_BAG)
    partial_sums = _sum_bags(values, steps, indices_of(starts_of(counts), bags, _STEPS_PER_BAG))
    return _sum_bags(partial_sums.double(), np.arange(len(partial_sums)), starts_of(bags)).to(values.dtype)


def _sum_widened(values: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
    pieces = [slice(None)]
    if len(counts) and copies_are_slow(values):
        pieces = cut_by_cost(len(counts), counts * values.shape[1], 4 * WIDENED_AT_ONCE)
    sums = []
    for runs in pieces:
        real = values.index_select(0, beside(indices_of(starts[runs], counts[runs]), values))
        sums.append(_sum(real.float(), starts_of(counts[runs]), counts[runs]))
    return torch.cat(sums)


def _sum_bags(values: Tensor, steps: np.ndarray, firsts: np.ndarray) -> Tensor:
    """Bag i has steps[firsts[i] : firsts[i + 1]]. Unlike index_add, this adds in a fixed order on a GPU too."""
    return functional.embedding_bag(beside(steps, values), values, beside(firsts, values), mode="sum")
