"""A result's file, in the format that its name promises."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from fusecli.base.dtypes import BF16
from fusecli.base.errors import InputError, UsageError, os_errors_as
from fusecli.base.slicing import cut
from fusecli.base.text import counted, listed
from fusecli.files.atomic import Destination, whole_file
from fusecli.files.formats import FORMATS
from fusecli.files.provenance import METADATA_KEY, Record, as_text, to_json
from fusecli.files.scratch import ScratchFile, write_exactly
from fusecli.files.tensors import RAGGED, PackedTensor, Tensor
from fusecli.files.writer import Layout, TensorSpec, Writer, checksum_of, file_sink, memory_sink

OFFSETS = "offsets"  # of a result whose steps are packed
PACKED_AXIS = "steps"
_SMALL_BYTES = 256 << 10
_VERIFIED_BYTES = 4 << 20  # at a time
_CHECKSUM_KEY = b'\\"checksum\\":\\"'
_CHECKSUM_DIGITS = 16
_OTHER_SUFFIXES = (
    *(suffix for format in FORMATS for suffix in format.suffixes),
    *".json .jsonl .tsv .txt .xls .xlsx .xml .yaml .yml .mat .nc .hdf .zarr .joblib .onnx .gguf .pq".split(),  # noqa: SIM905
    *".zip .tar .gz .bz2 .xz .zst .png .svg .jpg .pdf .html .db .sqlite".split(),  # noqa: SIM905
)
Check = Callable[[Destination], None]


class SafetensorsResult:
    """What it holds is settled; only the sources, given as JSON, may differ between the files that it writes."""

    suffix, can_resume = ".safetensors", True

    def __init__(self, specs: Sequence[TensorSpec], record: Record) -> None:
        self.layout = Layout(specs)
        self.notes: list[str] = []
        text = [spec.name for spec in specs if spec.is_text]
        self._record_start = to_json(record | {"text": text} if text else record)[:-1]

    def _record(self, sources: str, checksum: int) -> str:
        return f'{self._record_start},"sources":{sources},"checksum":"{checksum % 2**64:0{_CHECKSUM_DIGITS}x}"}}'

    def _header(self, sources: str, checksum: int) -> bytes:
        return self.layout.header(self._record(sources, checksum))

    @contextmanager
    def writing(self, path: str, sources: str, check: Check, is_quick: bool = False) -> Iterator[Writer]:
        """`check` raises if what is at the path mustn't be replaced. A quick job's file is made only at the end."""
        if is_quick and self.layout.nbytes <= _SMALL_BYTES:
            data = bytearray(self.layout.nbytes)
            yield (writer := Writer(memory_sink(data), self.layout.addresses))
            check(to := Destination(path))
            with whole_file(to) as descriptor:
                write_exactly(descriptor, self._header(sources, writer.checksum) + data, 0)
            return
        check(to := Destination(path))
        # Another run may write there meanwhile.
        with whole_file(to, lambda: check(Destination(path))) as descriptor:
            sink = file_sink(descriptor, len(self._header(sources, 0)), self.layout.nbytes)
            yield (writer := Writer(sink, self.layout.addresses, self.can_resume))
            write_exactly(descriptor, self._header(sources, writer.checksum), 0)

    def is_done(self, path: str, sources: str) -> bool:
        """The header tells any change of sources, options or version, and the checksum data that never got to disk."""
        wanted = self._header(sources, 0)
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            header, digits = file.read(len(wanted)), wanted.rindex(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
            is_whole = os.fstat(file.fileno()).st_size == len(wanted) + self.layout.nbytes
            if is_whole and header[:digits] + b"0" * _CHECKSUM_DIGITS + header[digits + _CHECKSUM_DIGITS :] == wanted:
                checksum = 0
                for spec in sorted(self.layout.specs, key=lambda spec: self.layout.addresses[spec.name]):
                    for piece in cut(spec.nbytes // spec.dtype.itemsize, _VERIFIED_BYTES // spec.dtype.itemsize):
                        data = file.read((piece.stop - piece.start) * spec.dtype.itemsize)
                        checksum += checksum_of(np.frombuffer(data, f"u{spec.dtype.itemsize}"))
                return header == self._header(sources, checksum)
        return False


class NpyResult(SafetensorsResult):
    suffix, can_resume = ".npy", False

    def __init__(self, specs: Sequence[TensorSpec], record: Record) -> None:
        super().__init__(specs[:1], record)
        instead = "Write a .safetensors file instead"
        if needed := [spec.name for spec in specs[1:] if not spec.is_optional]:
            raise InputError(f"a .npy file holds one array, but this job also yields {listed(needed)}", f"{instead}.")
        if specs[0].dtype == BF16:
            raise InputError("a .npy file can't hold bfloat16", f"{instead}, or choose another --dtype.")
        if record.get("uneven_steps") and not record["options"].get("no_mask"):
            raise InputError(
                "a .npy file can't record that zeros fill up the shorter scales, so pooling it later would count them",
                f"{instead}, or add --no-mask if the zeros should count.",
            )
        if left_out := [spec.name for spec in specs[1:]]:
            self.notes = [f"a .npy file holds one array, so it leaves out {listed(left_out)}"]

    def _header(self, sources: str, checksum: int) -> bytes:
        from numpy.lib import format as npy

        stream, (result,) = io.BytesIO(), self.layout.specs
        description = {"descr": f"<{result.dtype.storage}", "fortran_order": False, "shape": result.shape}
        npy.write_array_header_1_0(stream, description)
        return stream.getvalue()


class _TableResult(SafetensorsResult):
    """Tables are written row after row, so the tensors are gathered in a file beside the result first."""

    can_resume = False

    @contextmanager
    def writing(self, path: str, sources: str, check: Check, is_quick: bool = False) -> Iterator[Writer]:
        check(to := Destination(path))
        with whole_file(to, lambda: check(Destination(path))) as descriptor:
            scratch = ScratchFile(to.scratch_folder())
            yield Writer(file_sink(scratch.descriptor, 0, self.layout.nbytes), self.layout.addresses, False)
            with os_errors_as(path, "can't be written"):
                self._convert(descriptor, self._columns(scratch), f'{self._record_start},"sources":{sources}}}')

    def _columns(self, scratch: ScratchFile) -> dict[str, Tensor]:
        specs, addresses = self.layout.specs, self.layout.addresses
        columns = {spec.name: Tensor(spec.dtype, spec.shape, scratch, addresses[spec.name]) for spec in specs}
        if packed := [spec.name for spec in specs if spec.axes[:1] == (PACKED_AXIS,)]:
            offsets = columns.pop(OFFSETS).values()
            columns |= {name: PackedTensor(columns[name], offsets) for name in packed}
        texts: dict[str, Tensor] = {spec.name: as_text(columns[spec.name]) for spec in specs if spec.is_text}
        return texts | {name: column for name, column in columns.items() if name not in texts}

    def _convert(self, descriptor: int, columns: dict[str, Tensor], record: str) -> None:
        raise NotImplementedError


class ParquetResult(_TableResult):
    suffix = ".parquet"

    def _convert(self, descriptor: int, columns: dict[str, Tensor], record: str) -> None:
        from fusecli.files.tables.parquet_writer import write_parquet

        write_parquet(descriptor, columns, {METADATA_KEY: record})


class CsvResult(_TableResult):
    suffix = ".csv"

    def __init__(self, specs: Sequence[TensorSpec], record: Record) -> None:
        from fusecli.files.tables.csv_header import check_csv_columns

        super().__init__(specs, record)
        shapes = {spec.name: spec.shape[:1] if spec.is_text else spec.shape for spec in specs}
        packed = {spec.name: (0, RAGGED, *spec.shape[1:]) for spec in specs if spec.axes[:1] == (PACKED_AXIS,)}
        check_csv_columns(shapes | packed)

    def _convert(self, descriptor: int, columns: dict[str, Tensor], record: str) -> None:
        from fusecli.files.tables.csv_writer import write_csv

        if escaped := write_csv(descriptor, columns):
            self.notes = [f"{counted(escaped, 'text')} got a leading apostrophe, so that no spreadsheet runs it"]


RESULT_FORMATS = (SafetensorsResult, NpyResult, ParquetResult, CsvResult)


def result_format(path: str) -> type[SafetensorsResult]:
    """Safetensors, unless the extension says otherwise."""
    name = path.lower()
    for format in RESULT_FORMATS:
        if name.endswith(format.suffix):
            return format
    if name.endswith(_OTHER_SUFFIXES):
        suffixes = ", ".join(format.suffix for format in RESULT_FORMATS)
        raise UsageError(f"results can't be written in the format of {path}", f"Use a name that ends in {suffixes}.")
    return SafetensorsResult


def has_data_suffix(path: str) -> bool:
    return path.lower().endswith((*_OTHER_SUFFIXES, CsvResult.suffix))
