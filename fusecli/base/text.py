"""Ordering and wording the names and sizes that come from files."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

_DIGITS = re.compile(r"0*([0-9]+)")


@lru_cache(maxsize=4096)
def natural_key(name: str) -> str:
    """Sorts scale_2 before scale_10: each number is preceded by its length."""
    return _DIGITS.sub(lambda number: f"0{len(number[1]):09}{number[1]}", name) + "\0" + name


def listed(names: Iterable[object], most: int = 12) -> str:
    words = [str(name) for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest if words else "none"


def shape_text(shape: Sequence[object]) -> str:
    return f"({', '.join(['varies' if length == -1 else str(length) for length in shape])})"


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name can't steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def portable(path: str) -> str:
    """A file's name as it reads in UTF-8, whatever the locale."""
    return path if path.isascii() else os.fsencode(path).decode(errors="surrogateescape")


def shell_words(words: Iterable[str]) -> str:
    """`words` as a line that can be pasted into a shell, whatever they hold."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    import shlex

    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
