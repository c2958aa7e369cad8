"""Fetching the next head's units a few tokens at a time, while this head's arithmetic keeps the processor busy.

A head's units lie a whole token apart, which is too far for the processor to foresee.
"""

from collections.abc import Sequence

from fusecli.backends.compiled.ir import Value

_WIDEST = 128  # a wider head is a stream of its own


class Lookahead:
    """Moves through one row of some arrays, whose tokens lie `stride` apart."""

    def __init__(self, arrays: Sequence[Value], count: Value, stride: int, width: int) -> None:
        self._code, self._arrays, self._count, self._stride, self._width = count.code, arrays, count, stride, width
        self._next, self._stop = self._code.variable("i64"), self._code.variable("i64")

    def aim_after(self, head: Value, heads: int) -> None:
        """The last head is followed by the next row's first."""
        start = (head < heads - 1).select((head + 1) * self._width, self._count * self._stride)
        self._next.store(start)
        self._stop.store(start + self._count * self._stride)

    def advance(self, tokens: int) -> None:
        if self._width > _WIDEST:
            return
        at = self._next.load()
        with self._code.when(at < self._stop.load()):
            for array in self._arrays:
                for token in range(tokens):
                    (array + at + token * self._stride).prefetch(self._width, level=2)
            self._next.store(at + tokens * self._stride)
