"""Which kernels a fusion repays compiling. Only the work decides, so that results don't depend on the cores."""

import threading
from functools import cache
from typing import NamedTuple

from fusecli.backends.base import Backend
from fusecli.base.dtypes import F32, DType
from fusecli.fusion.shortcuts.cost import COMPILING, product_calls
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, head_width

ATTENTION_PAYS_AT_FLOPS = 2 * COMPILING
LINEAR_PAYS_AT_FLOPS = 2e10


class Kernels(NamedTuple):
    linear: bool = False
    attention: bool = False


def start_compiling(
    flops: float, sizes: Sizes, strategy: Strategy | None, backend: Backend, arithmetic: DType, jobs: int
) -> Kernels:
    """Those that pay, which are compiled in the background from now on. Only attention has a `strategy`."""
    if backend.name != "numpy" or arithmetic != F32:
        return Kernels()
    attention, attention_flops, attention_pays = None, 0, False
    if strategy and not strategy.one_key:
        width, pairs = head_width(strategy, sizes), sizes.tokens[0] * sum(sizes.tokens[1:])
        attention = (sizes.tokens[0], sizes.heads, width, strategy.absorb)
        attention_flops = 4 * sizes.heads * width * pairs * sizes.rows
        attention_pays = (attention_flops + 2 * product_calls(strategy, sizes)) * jobs >= ATTENTION_PAYS_AT_FLOPS
    # Most of the cost is loading the compiler, which the second kernel gets for nothing.
    linear = (flops - attention_flops) * jobs >= LINEAR_PAYS_AT_FLOPS / (3 if attention_pays else 1)
    if not (linear or attention_pays):
        return Kernels()
    _compile_in_background(linear, attention)
    return Kernels(linear, bool(attention))


@cache
def _compile_in_background(linear: bool, attention: tuple[int, int, int, bool] | None) -> None:
    def compile_kernels() -> None:
        from fusecli.backends.compiled.attention import prepare, target_for
        from fusecli.backends.compiled.kernels import compiled, host
        from fusecli.backends.compiled.linear import write_linear

        target = host()
        if target and target.panel and linear:
            compiled(write_linear, target.panel)
        if attention:
            queries, heads, width, shared = attention
            if target := target_for(queries, heads, shared):
                prepare(heads, width, shared, target)

    threading.Thread(target=compile_kernels, daemon=True).start()
