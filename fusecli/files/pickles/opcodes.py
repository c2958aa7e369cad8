"""Screening a pickle's opcodes, since `find_class` alone doesn't make the unpickler safe.

It would allocate whatever a length or a memo index says, look extension codes up in a table of the whole process, and
hash keys, which for a deep or much shared tuple crashes or never ends.
"""

import re
from collections.abc import Callable
from pickle import APPENDS, EMPTY_DICT, EMPTY_LIST, FRAME, LONG_BINPUT, NEXT_BUFFER, REDUCE, STOP, TUPLE, TUPLE2

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.files.pickles.spans import LongText, Span
from fusecli.files.source import check_header_size
from fusecli.files.stores import OpenFile

_WINDOW_BYTES = 16 << 10
_INLINE_BYTES = 256  # longer strings and bytes are left in the file
_LONGEST_OPCODE_BYTES = 1024
_BYTES_PER_VALUE = 64  # more than a NumPy scalar takes


def _short_payload(padding: bytes) -> bytes:
    return b"(?:%b)" % b"|".join(rb"\x%02x%b.{%d}" % (size, padding, size) for size in range(16))


# A run of opcodes that need no attention; `pickletools` documents them. The last memo index here takes 16 MB.
_HARMLESS = re.compile(
    rb"(?:[()\]01NQRabeostu\x85-\x89\x93\x94]+|[Khq\x80].|M..|[Jj]....|G.{8}|r..[\0-\x0f]\0"
    rb"|X%b|[CU\x8a\x8c]%b|c[^\n]{1,500}\n[^\n]{1,500}\n|I-?\d{1,20}\n)*"
    % (_short_payload(rb"\0\0\0"), _short_payload(b"")),
    re.DOTALL,
)
_CUT_SHORT = rb"|[Khq\x80]|M.?|[Jjr].{,3}|G.{,7}|c[^\n]*\n?[^\n]*|I-?\d*"
# The bytes that hold the length of each opcode's payload: integers, bytes, and then strings.
_LENGTH_BYTES = {b"\x8a": 1, b"\x8b": 4, b"C": 1, b"B": 4, b"\x8e": 8, b"\x96": 8}
_LENGTH_BYTES |= {b"\x8c": 1, b"X": 4, b"\x8d": 8, b"U": 1, b"T": 4}
_LONG_STRINGS = b"X\x8dT"
_REPLACEMENTS = {
    b"\x81": REDUCE,  # NEWOBJ and NEWOBJ_EX insist on a real class
    b"\x92": TUPLE2 + REDUCE,
    b"\x8f": EMPTY_LIST,  # EMPTY_SET, ADDITEMS and FROZENSET would hash
    b"\x90": APPENDS,
    b"\x91": TUPLE,
}


def screen(span: Span, start: int, new_dict: Callable[[], object]) -> tuple[bytes, list[object], int]:
    """A safe version of the pickle at `start`, the objects that its NEXT_BUFFER opcodes push, and the pickle's end."""
    program = bytearray()
    pushed: list[object] = []
    window, at = span.read(start, _WINDOW_BYTES), 0
    while True:
        run = _HARMLESS.match(window, at)
        assert run
        program += run[0]
        at += len(run[0])
        is_near_end = len(window) - at < _LONGEST_OPCODE_BYTES
        if is_near_end and start + len(window) < span.size:
            _check_size(span, len(program), len(pushed))
            start += at
            window, at = span.read(start, _WINDOW_BYTES), 0
            continue
        opcode = window[at : (at := at + 1)]
        if opcode == STOP:
            # As one frame, it is fetched in one call.
            return b"".join([FRAME, (len(program) + 1).to_bytes(8, "little"), program, STOP]), pushed, start + at
        if opcode == EMPTY_DICT:
            program += NEXT_BUFFER
            pushed.append(new_dict())
        elif width := _LENGTH_BYTES.get(opcode):
            size = int.from_bytes(window[at : at + width], "little")
            payload = span.part(start + at + width, size)
            if size < _INLINE_BYTES:
                program += window[at - 1 : at + width + size]
            else:
                program += NEXT_BUFFER
                pushed.append(LongText(span.store, payload.address, size) if opcode in _LONG_STRINGS else payload)
            at += width + size
        elif opcode in _REPLACEMENTS:
            program += _REPLACEMENTS[opcode]
        elif opcode == FRAME:
            at += 8
        elif opcode == LONG_BINPUT and int.from_bytes(window[at : at + 4], "little") <= len(program):
            program += window[at - 1 : (at := at + 4)]
        elif b"joblib.numpy_pickle" in program:  # it writes each array's bytes between two opcodes
            raise joblib_dump()
        elif is_near_end and re.fullmatch(_CUT_SHORT, window[at - 1 :], re.DOTALL):
            raise EOFError("its pickle has no end")
        else:
            raise FileError(
                f"damaged, or pickled in a way that can't be loaded safely (opcode 0x{opcode.hex()})",
                "Copy it again; or if you trust it, load it in Python and save its tensors with safetensors.",
            )


def _check_size(span: Span, program_bytes: int, pushed: int) -> None:
    """Values are counted exactly only once they are built, and an opcode of one byte builds a hundred."""
    if max(pushed, (program_bytes - limits.HEADER_BYTES) // _BYTES_PER_VALUE) > limits.PICKLED_VALUES:
        raise too_many_values()
    if not isinstance(span.store, OpenFile):  # it may have been inflated from next to nothing
        check_header_size(program_bytes)


def too_many_values() -> FileError:
    return FileError(
        f"it holds more Python values than the limit of {limits.PICKLED_VALUES:,}", "Save a flat dict of tensors."
    )


def joblib_dump() -> FileError:
    return FileError(
        "this is a joblib dump, not a plain pickle",
        "If you trust it, load it with joblib.load and save its arrays with np.savez or safetensors.",
    )
