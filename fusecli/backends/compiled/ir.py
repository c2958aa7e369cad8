"""Writes one LLVM function as text: values with arithmetic, loops and branches.

The text is in SSA form with its loops rotated, so it needs none of LLVM's optimisation passes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

CACHE_LINE_FLOATS = 16
SYMBOL = "kernel"


class Value:
    """A number, a vector or a pointer. A Python number beside it takes its type; a pointer moves by elements."""

    def __init__(self, code: Function, kind: str, name: str) -> None:
        self.code, self.kind, self.name = code, kind, name
        count, _, self.element = kind.strip("<>").rpartition(" x ")
        self.lanes = int(count or 1)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)

    def apply(self, operation: str, other: Value | float) -> Value:
        prefix = "" if self.element.startswith("i") else "f"
        return self.code.emit(self.kind, f"{prefix}{operation} {self}, {self.like(other).name}")

    def __add__(self, other: Value | float) -> Value:
        if other == 0:
            return self
        if self.kind.endswith("*"):
            return self.code.emit(self.kind, f"getelementptr {self.kind[:-1]}, {self}, {self.code.index(other)}")
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    def __lt__(self, other: Value | float) -> Value:
        compare = "icmp slt" if self.element.startswith("i") else "fcmp olt"
        return self.code.emit(vector("i1", self.lanes), f"{compare} {self}, {self.like(other).name}")

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self

    def select(self, if_true: Value, if_false: Value) -> Value:
        return self.code.emit(if_true.kind, f"select {self}, {if_true}, {if_false}")

    def min(self, other: Value | float) -> Value:
        return (self < other).select(self, self.like(other))

    def max(self, other: Value | float) -> Value:
        return (self > other).select(self, self.like(other))

    def cast(self, operation: str, element: str) -> Value:
        kind = vector(element, self.lanes)
        return self.code.emit(kind, f"{operation} {self} to {kind}")

    def opaque(self) -> Value:
        """The same counter, hidden from LLVM's strength reduction, which would add half to the time to compile."""
        return self.code.emit(self.kind, f'call {self.kind} asm "", "=r,0"({self}) readnone nounwind')

    def math(self, name: str, *others: Value | float) -> Value:
        """One of LLVM's floating-point intrinsics, with this value as its first argument."""
        element = "f64" if self.element == "double" else "f32"
        suffix = element if self.lanes == 1 else f"v{self.lanes}{element}"
        return self.code.call(self.kind, f"llvm.{name}.{suffix}", self, *map(self.like, others))

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.code.emit(f"<{len(picks)} x {self.element}>", f"shufflevector {self}, {other}, {mask}")

    def broadcast(self, lanes: int) -> Value:
        return self.code.emit(f"<1 x {self.kind}>", f"bitcast {self} to <1 x {self.kind}>").repeat(lanes)

    def first(self) -> Value:
        return self if self.lanes == 1 else self.code.emit(self.element, f"extractelement {self}, i32 0")

    def repeat(self, times: int) -> Value:
        return self if times == 1 else self.shuffle(self, [*range(self.lanes)] * times)

    def load(self, lanes: int = 1) -> Value:
        kind = vector(self.kind[:-1], lanes)
        return self.code.emit(kind, f"load {kind}, {self.cast('bitcast', kind + '*')}, align 2")

    def prefetch(self, floats: int, level: int = 1) -> None:
        """Start loading into this level of the caches, 1 or 2. It is only a hint, so any address will do."""
        read, keep, data = (self.code.constant(flag, "i32") for flag in (0, 4 - level, 1))
        for line in range(0, floats, CACHE_LINE_FLOATS):
            self.code.call("void", "llvm.prefetch.p0", (self + line).cast("bitcast", "i8*"), read, keep, data)

    def store(self, value: Value) -> None:
        self.code.lines.append(f"store {value}, {self.cast('bitcast', value.kind + '*')}, align 4")


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Function:
    def __init__(self, **parameters: str) -> None:
        self.arguments = [Value(self, kind, f"%{parameter}") for parameter, kind in parameters.items()]
        self.lines: list[str] = []
        self._variables: list[str] = []
        self._block = "entry"
        self._declarations: dict[str, str] = {}

    def __str__(self) -> str:
        header = f"define void @{SYMBOL}({', '.join(map(str, self.arguments))}) nounwind {{"
        return "\n".join(
            [header, "entry:", *self._variables, *self.lines, "ret void", "}", *self._declarations.values()]
        )

    def emit(self, kind: str, instruction: str) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(instruction if kind == "void" else f"{name} = {instruction}")
        return Value(self, kind, name)

    def variable(self, kind: str) -> Value:
        """The address of a place on the stack."""
        name = f"%variable{len(self._variables)}"
        self._variables.append(f"{name} = alloca {kind}")
        return Value(self, f"{kind}*", name)

    def call(self, kind: str, name: str, *arguments: Value) -> Value:
        self._declarations[name] = f"declare {kind} @{name}({', '.join(value.kind for value in arguments)})"
        return self.emit(kind, f"call {kind} @{name}({', '.join(map(str, arguments))})")

    def constant(self, number: float, element: str = "float", lanes: int = 1) -> Value:
        text = str(number)
        if not element.startswith("i"):
            # LLVM spells a float as the bits of the double that equals it.
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
        if lanes > 1:
            text = f"<{', '.join([f'{element} {text}'] * lanes)}>"
        return Value(self, vector(element, lanes), text)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, vector("i32", lanes), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")

    def index(self, number: Value | float) -> Value:
        return number if isinstance(number, Value) else self.constant(number, "i64")

    @contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1, carry: list[Value] | None = None) -> Iterator[Value]:
        """`for index in range(0, stop, step)`, where `stop` is positive.

        What the body assigns to the items of `carry` reaches the next turn, and the code after the loop.
        """
        carry = carry or []
        before, body, initial = self._block, f"loop{len(self.lines)}", [self.index(0), *carry]
        self._branch(f"label %{body}", then=body)
        first_phi = len(self.lines)
        index, *carry[:] = [self.emit(value.kind, f"phi {value.kind} [{value.name}, %{before}]") for value in initial]
        yield index
        following = (index + step).opaque()
        for line, value in enumerate([following, *carry], first_phi):
            self.lines[line] += f", [{value.name}, %{self._block}]"
        self._branch(f"{following < stop}, label %{body}, label %{body}.end", then=f"{body}.end")

    @contextmanager
    def when(self, condition: Value, carry: list[Value] | None = None) -> Iterator[None]:
        """What the body assigns to the items of `carry` reaches the code after it."""
        carry = carry or []
        before, body, initial = self._block, f"when{len(self.lines)}", [*carry]
        self._branch(f"{condition}, label %{body}, label %{body}.end", then=body)
        yield
        inside = self._block
        self._branch(f"label %{body}.end", then=f"{body}.end")
        carry[:] = [
            self.emit(old.kind, f"phi {old.kind} [{old.name}, %{before}], [{new.name}, %{inside}]")
            for old, new in zip(initial, carry, strict=True)
        ]

    def _branch(self, targets: str, then: str) -> None:
        self.lines += [f"br {targets}", f"{then}:"]
        self._block = then
