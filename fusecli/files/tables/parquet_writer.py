"""Results as Parquet: a column for each tensor, and a row group for each block of rows."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from fusecli.files.tables.arrays import read_rows, text_array
from fusecli.files.tables.blocks import row_blocks
from fusecli.files.tensors import Tensor

_BLOCK_ELEMENTS = 1 << 20


def write_parquet(descriptor: int, columns: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    names = text_array(columns).to_pylist()
    schema = pa.schema(
        [(name, read_rows(tensor, slice(0, 0)).type) for name, tensor in zip(names, columns.values(), strict=True)],
        {key.encode(errors="replace"): value.encode(errors="replace") for key, value in sorted(metadata.items())},
    )
    # Parquet's settings go by the path to a column's elements.
    by_path = {
        name + ".list.element" * (len(tensor.shape) - 1): tensor
        for name, tensor in zip(names, columns.values(), strict=True)
    }
    # Features don't repeat: Snappy saves nothing on them, and Zstandard 7%.
    compressible = [path for path, tensor in by_path.items() if tensor.dtype.kind != "float"]
    with (
        open(descriptor, "wb", closefd=False) as sink,
        pq.ParquetWriter(
            sink,
            schema,
            compression={path: "snappy" if path in compressible else "none" for path in by_path},
            use_dictionary=compressible,
            write_statistics=[path for path, tensor in by_path.items() if len(tensor.shape) == 1],
            write_batch_size=1 << 16,
            memory_pool=pa.system_memory_pool(),  # the default pool holds on to tens of megabytes
        ) as writer,
    ):
        for rows in row_blocks(columns.values(), _BLOCK_ELEMENTS):
            arrays = [read_rows(tensor, rows) for tensor in columns.values()]
            writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
