"""Arrow columns of strings, dates and times, as text."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from fusecli.files.arrow_buffers import storage_array, value_type
from fusecli.files.libraries import decoding
from fusecli.files.tensors import TextTensor

BATCH_ROWS = 4096
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_ZERO_FRACTION = re.compile(r"\.0+(?![0-9])")


def is_text(type: pa.DataType) -> bool:
    type = value_type(type)
    return type in _STRINGS or pa.types.is_date(type) or pa.types.is_time(type) or pa.types.is_timestamp(type)


def text_column(
    rows: int, arrays: Callable[[], Iterable[pa.Array]], path: str, check_size: Callable[[int], None] = lambda _: None
) -> TextTensor:
    def load() -> np.ndarray:
        parts = [np.empty(0, "S1")]
        with decoding(path):
            for array in map(storage_array, arrays()):
                for start in range(0, len(array), BATCH_ROWS):
                    texts = _encoded(array.slice(start, BATCH_ROWS))
                    check_size(rows * max(map(len, texts)))
                    parts.append(np.array(texts, "S"))
            return np.concatenate(parts).reshape(rows)

    return TextTensor((rows,), load)


def _encoded(array: pa.Array) -> list[bytes]:
    if value_type(array.type) in _STRINGS:
        return [(text or "").encode() for text in array.to_pylist()]
    # Parquet has no unit of seconds, so the same times would otherwise read differently from there.
    return [_ZERO_FRACTION.sub("", text or "").encode() for text in array.cast(pa.string()).to_pylist()]
