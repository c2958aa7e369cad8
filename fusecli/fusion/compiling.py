"""Whether attention repays a compiled kernel. Only the work decides, so that results don't depend on the cores."""

import threading
from functools import cache

from fusecli.backends.base import Backend
from fusecli.base.dtypes import F32, DType
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, head_width

PAYS_AT_FLOPS = 4e9
_FEWEST_PAIRS = 32  # of a head's queries and keys in a row; fewer leave the vector lanes empty


def compiling_pays(sizes: Sizes, strategy: Strategy, backend: Backend, arithmetic: DType, jobs: int) -> bool:
    """If so, the kernel is compiled in the background from now on."""
    width, pairs = head_width(strategy, sizes), sizes.tokens[0] * sum(sizes.tokens[1:])
    flops = 4 * sizes.heads * width * pairs * sizes.rows * jobs
    is_possible = backend.name == "numpy" and arithmetic == F32 and not strategy.one_key
    if not is_possible or flops < PAYS_AT_FLOPS or pairs < _FEWEST_PAIRS:
        return False
    _start_compiling(sizes.heads, width, strategy.absorb)
    return True


@cache
def _start_compiling(heads: int, width: int, shared: bool) -> None:
    def compile_kernel() -> None:
        from fusecli.backends.compiled.attention import prepare
        from fusecli.backends.compiled.kernels import host

        if target := host():
            prepare(heads, width, shared, target)

    threading.Thread(target=compile_kernel, daemon=True).start()
