"""Reading CSV tables, and writing Parquet and CSV."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusecli.base import dtypes, limits
from fusecli.base.errors import FileError, InputError
from fusecli.files.source import Source
from fusecli.files.stores import MemoryStore
from fusecli.files.tables import csv_writer, parquet_writer
from fusecli.files.tables.csv_header import check_csv_columns
from fusecli.files.tables.csv_reader import read_csv
from fusecli.files.tables.csv_writer import write_csv
from fusecli.files.tables.parquet_writer import write_parquet
from fusecli.files.tensors import RAGGED, RaggedTensor, Tensor, tensor_of, text_tensor

NAN, INF = float("nan"), float("inf")
CLEAN = "id,grade,score\n007,low,0.5\n7,né,-1.25\nNA,high,3\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with Source(str(path), "table") as source:
            read_csv(source, source.open(str(path)))
        return source.tensors

    return read


@pytest.fixture
def written(tmp_path):
    def written(write, *arguments):
        with open(tmp_path / "result", "wb") as file:
            returned = write(file.fileno(), *arguments)
        return (tmp_path / "result").read_bytes(), returned

    return written


def texts(column):
    return [text.decode() for text in column.values().tolist()]


def semicolon_table(values):
    return "id;x\n" + "".join(f"r{row};{value}\n" for row, value in enumerate(values))


class Steps(RaggedTensor):
    """Its rows are stored last to first."""

    def __init__(self, rows):
        store = MemoryStore(np.concatenate(rows[::-1]))
        super().__init__(dtypes.F32, (len(rows), RAGGED, *rows[0].shape[1:]), store)
        self.addresses = store.data.size - np.cumsum([row.nbytes for row in rows])
        self.steps = np.array([len(row) for row in rows])

    def locate(self, rows):
        return self.addresses[rows], self.steps[rows]


SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "\ufeffsep=;\r\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " ,\xa0 ").replace("\n", " \n "),
    "quotes": '"id","grade","score"\n"007","low",0.5\n"7","né",-1.25\n"NA","high",3\n',
    "spaces around quotes": '"id", "grade" ,score\n007, "low" ,0.5\n "7",né,-1.25\nNA,high, "3" ',
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n\n,,\n \n, ,,,\n"),
    "a row of empty quotes": CLEAN + '"",""\n',
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "only the rows end in separators": CLEAN.replace("\n", ",\n").replace("score,", "score"),
    "only the header does": CLEAN.replace("score", "score,,"),
    "title": "Grades\n\n" + CLEAN,
    "padded titles": '"Grades,\nfinal",,\r\n,by Ann,\r\n,,\r\n' + CLEAN,
    "title with a comma": "Grades, final\n" + SEMICOLONS,
}


@pytest.mark.parametrize("form", SAVED)
def test_ways_of_saving_change_nothing(read, form):
    table = read(SAVED[form])
    assert list(table) == ["id", "grade", "score"]
    assert texts(table["id"]) == ["007", "7", "NA"]
    assert texts(table["grade"].typed()) == ["low", "né", "high"]
    assert table["score"].typed().values().tolist() == [0.5, -1.25, 3]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n"x,\r\n""y""", "p,q"\n5" disk,\n', {"a": ['x,\r\n"y"', '5" disk'], "b": ["p,q", ""]}),
        ('"a","b;c"\n"1","x;y"\n', {"a": ["1"], "b;c": ["x;y"]}),
        ("id,tags\n1,a;b\n2,c;d\n3,e;f\n", {"id": ["1", "2", "3"], "tags": ["a;b", "c;d", "e;f"]}),
        ("id;mass, kg\na;1,5\n", {"id": ["a"], "mass, kg": ["1,5"]}),
        ('"",id,y\n"1",a,x\n', {"unnamed": ["1"], "id": ["a"], "y": ["x"]}),
        (",y\n0,\n1,a\n2,b\n", {"unnamed": ["0", "1", "2"], "y": ["", "a", "b"]}),
        ("id\n1e5\n\n1.50\na|b\nc\n", {"id": ["1e5", "1.50", "a|b", "c"]}),
        ("y\n1,5\n2,5\n3,5\n", {"y": ["1,5", "2,5", "3,5"]}),
        ("id,y", {"id": [], "y": []}),
        ("id,y\n", {"id": [], "y": []}),
    ],
)
def test_shapes_of_tables(read, content, expected):
    assert {name: texts(column) for name, column in read(content).items()} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n,,\n", "the table is empty"),
        ("\nid,y, y\n", "line 2 names 2 columns 'y'"),
        ('id,y\n"a\nb",1\n\nc\n', "line 5 has 1 value, and the header on line 1 has 2: 'c'"),
        ("sep=,\nid,y\na,1\nb,2,5\n", "line 4 has '5' in column 3, which has no name in the header on line 2"),
        ("id,,y\na,,1\nb,note,2\n", "line 3 has 'note' in column 2"),
        ("id,\na,\nb,note\nc,\nd,\n", "line 3 has 'note' in column 2"),
        ('"id"\t"y"\n"1"\t"a"\t5\n"2"\t"b"\t6\n', "line 2 has '5' in column 3"),
        ('id,y\ra,1\rb,"low\rc,high\r', "line 3 has a quote that doesn't close at the end of its value: '\"low'"),
        ('id,y\na,"low\nb,"high"\n', "line 2 has a quote"),
        (CLEAN.encode("cp1252"), 'line 3 isn\'t UTF-8 text .*"CSV UTF-8"'),
        (CLEAN.encode("utf-16"), 'line 1 isn\'t UTF-8 text .*"CSV UTF-8"'),
        ("id,y\n".encode("utf-16-le"), "line 1 isn't UTF-8 text"),
        (b"PK\x03\x04\x14\0", 'workbook .*"CSV UTF-8"'),
    ],
)
def test_faulty_tables(read, content, message):
    with pytest.raises(FileError, match=f"table.csv: .*{message}"):
        read(content)


def test_rows_across_arrows_blocks(read):
    notes = [f"line\n{row}" for row in range(80_000)]
    table = read("id,note\n" + "".join(f'{row},"{note}"\n' for row, note in enumerate(notes)))
    assert table["id"].typed().values().tolist() == list(range(80_000))
    assert texts(table["note"]) == notes
    assert texts(read(f"id,note\na,{'x' * 3_000_000}\n")["note"]) == ["x" * 3_000_000]


def test_one_long_text_is_not_padded_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR_BYTES", 0)
    table = read("id,note\n" + "a,b\n" * 1000 + f"c,{'x' * 5000}\n")
    with pytest.raises(FileError, match=r"line 1002 has 'x+\.\.\.' in note"):
        table["note"].values()


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (["0", "-3", str(2**63 - 1)], "I64", [0, -3, 2**63 - 1]),
        (["+1", "-1"], "F64", [1, -1]),
        (["1", "", "NA", "NaN", "#N/A", "null"], "F64", [1, *[NAN] * 5]),
        (["1e5", ".5", "1.50", "-Inf", "1E+300"], "F64", [1e5, 0.5, 1.5, -INF, 1e300]),
        (["1,234", "0,125", "1,5E-03", "NA"], "F64", [1.234, 0.125, 0.0015, NAN]),
        (["1.234", "1234.567"], "F64", [1.234, 1234.567]),
        (["TRUE", "false", "True"], "BOOL", [True, False, True]),
    ],
)
def test_typed_numbers(read, values, dtype, expected):
    column = read(semicolon_table(values))["x"]
    assert column.typed().dtype.name == dtype
    np.testing.assert_array_equal(column.typed().values(), expected)
    assert texts(column) == values


@pytest.mark.parametrize(
    "values",
    [
        ["007", "7", "8"],
        ["1", str(2**63)],
        ["", str(2**53 + 1)],
        ["true", "false", ""],
        ["1", "2", "1", "2", "4a"],
        ["cat", "1.5", "dog"],
        ["01.02.2024", "2024-02-01", "192.168.100.1"],
        ["0x1F", "0x20"],
    ],
)
def test_codes_and_classes_stay_text(read, values):
    column = read(semicolon_table(values))["x"]
    assert column.typed() is column


@pytest.mark.parametrize(
    ("values", "found"),
    [
        (["5", "1,234"], "line 3 has '1,234' in x, where ',' may mark either"),
        (["1.234", "12.500"], "line 2 has '1.234' in x, where '.' may mark either"),
        (["2,5", "1.234,5"], "line 3 has '1.234,5'"),
        (["2,5", "1.234", "3,5"], "line 3 has '1.234'"),
        (["1 234", "1'234'567"], "line 2 has '1 234'"),
        (["12%", "15%"], "line 2 has '12%'"),
        (["0.5", "0.5", "#DIV/0!"], "line 4 has '#DIV/0!'"),
        (["34", "unknown", "51", "28"], "line 3 has 'unknown'"),
        ([*["1.5"] * 100, "?"], r"line 102 has '\?'"),
    ],
)
def test_doubtful_numbers_are_errors_once_typed(read, values, found):
    column = read(semicolon_table(values))["x"]
    assert texts(column) == values
    with pytest.raises(FileError, match=f"table.csv: {found}"):
        column.typed()


def test_the_rest_of_the_file_shows_the_decimal_mark(read):
    assert read("x;y\n1,234;0,5\n")["x"].typed().values().tolist() == [1.234]
    assert read("x,y\n1.234,a\n")["x"].typed().values().tolist() == [1.234]
    for content in ("x;y\n1.234;0,5\n", "x;y;z\n1.234;0,5;0.5\n", 'x,y\n"1,234",0.5\n'):
        with pytest.raises(FileError, match=r"line 2 has '1.234' in x"):
            read(content)["x"].typed()
    with pytest.raises(FileError, match="line 7 has '1,234'"):
        read('Title\nid;x\n"a\nb";1\n;\n\nc;1,234\n')["x"].typed()


def test_parquet_holds_every_kind_of_column(written, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_BLOCK_ELEMENTS", 40)
    rng = np.random.default_rng(0)
    grid = rng.standard_normal((3, 2, 4), "f4")
    tokens = [rng.standard_normal((steps, 2), "f4") for steps in (3, 0, 1)]
    columns = {
        "id": text_tensor(["né", "", "bad\udcff"]),
        "grid": tensor_of(grid).transpose([0, 2, 1]),
        "half": tensor_of(np.array([[0.5], [1], [-2]], "f2")),
        "brain": Tensor(dtypes.BF16, (3,), MemoryStore(np.array([0x3F80, 0x4000, 0x3F00], "i2"))),
        "mask": tensor_of(np.array([[True, False], [False, False], [False, True]])),
        "count": tensor_of(np.array([1, 2, 3], ">i4")),
        "nothing": tensor_of(np.empty((3, 0), "f4")),
        "tokens": Steps(tokens),
        "scores": Steps([row[:, 0] for row in tokens]),
    }
    data, _ = written(write_parquet, columns, {"recipe": "é\udcff"})
    file = pq.ParquetFile(io.BytesIO(data))
    assert file.read().to_pydict() == {
        "id": ["né", "", "bad\ufffd"],
        "grid": grid.transpose(0, 2, 1).tolist(),
        "half": [[0.5], [1], [-2]],
        "brain": [1, 2, 0.5],
        "mask": [[True, False], [False, False], [False, True]],
        "count": [1, 2, 3],
        "nothing": [[], [], []],
        "tokens": [row.tolist() for row in tokens],
        "scores": [row[:, 0].tolist() for row in tokens],
    }
    assert file.schema_arrow.field("grid").type == pa.list_(pa.list_(pa.float32(), 2), 4)
    assert file.schema_arrow.field("tokens").type == pa.list_(pa.list_(pa.float32(), 2))
    assert file.schema_arrow.metadata == {b"recipe": "é?".encode()}
    assert file.num_row_groups == 2
    chunks = [file.metadata.row_group(0).column(place) for place in (1, 4)]
    settings = [(chunk.compression, chunk.is_stats_set) for chunk in chunks]
    assert settings == [("UNCOMPRESSED", False), ("SNAPPY", False)]
    assert not chunks[0].has_dictionary_page
    assert pd.read_parquet(io.BytesIO(data))["half"][2].tolist() == [-2]
    assert written(write_parquet, columns, {"recipe": "é\udcff"})[0] == data


def test_results_without_rows(written):
    columns = {"id": text_tensor([]), "x": tensor_of(np.empty((0, 2), "f4"))}
    assert written(write_csv, columns) == ('\ufeff"id","x_0","x_1"\n'.encode(), 0)
    table = pq.read_table(io.BytesIO(written(write_parquet, columns, {})[0]))
    assert table.to_pydict() == {"id": [], "x": []}
    assert table["x"].type == pa.list_(pa.float32(), 2)


def test_csv_bytes(written):
    columns = {
        "id": text_tensor(['a,"b"', "=1+1", "\udcff"]),
        "x": tensor_of(np.array([[0.1, -2], [NAN, -INF], [1e-7, 3]], "f4")),
        "@n": tensor_of(np.array([-1, 0, 2**63 - 1])),
        "ok": tensor_of(np.array([True, False, True])),
        "half": tensor_of(np.array([0.5, 1, -2], "f2")),
    }
    expected = (
        '\ufeff"id","x_0","x_1","\'@n","ok","half"\n'
        '"a,""b""",0.1,-2,-1,true,0.5\n'
        '"\'=1+1",nan,-inf,0,false,1\n'
        '"\ufffd",1e-7,3,9223372036854775807,true,-2\n'
    )
    assert written(write_csv, columns) == (expected.encode(), 2)


def test_text_comes_back_from_csv(written, read):
    escaped = ["=1+1", "+a", "-1", "@x", "'=1", "''-a", " =a", "\tb", "\rc"]
    values = [*escaped, "'tis", "'", "a=b", "007", 'a;"b"\nc,d', ""]
    data, count = written(write_csv, {"=name": text_tensor(values), "'@": tensor_of(np.arange(len(values)))})
    table = read(data)
    assert list(table) == ["=name", "'@"]
    assert texts(table["=name"]) == values
    assert count == len(escaped) + 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_come_back_from_csv(written, read, monkeypatch, dtype):
    monkeypatch.setattr(csv_writer, "_BLOCK_ELEMENTS", 500)
    values = np.frombuffer(np.random.default_rng(0).bytes(6000 * int(dtype[1])), dtype).reshape(-1, 3)
    data, _ = written(write_csv, {"x": tensor_of(values)})
    ours = np.stack([column.typed().values() for column in read(data).values()], 1)
    theirs = pd.read_csv(io.BytesIO(data))
    assert list(theirs) == ["x_0", "x_1", "x_2"]
    np.testing.assert_array_equal(ours.astype(dtype), values)
    np.testing.assert_array_equal(theirs.to_numpy(dtype), values)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (5, 2, 3)}, r"x is \(5, 2, 3\)"),
        ({"x": (5, RAGGED)}, r"x is \(5, varies\)"),
        ({"x": (5, 2), "x_1": (5,)}, "x and x_1 would both make the CSV column x_1"),
        ({"x": (5, 0)}, r"x is \(5, 0\)"),
    ],
)
def test_shapes_that_csv_cannot_hold(shapes, message):
    check_csv_columns({"x": (5, 2), "x_2": (5,)})
    with pytest.raises(InputError, match=rf"{message}.*\.parquet or \.safetensors"):
        check_csv_columns(shapes)


@pytest.mark.parametrize("room_bytes", [0, 1, 50_000])
@pytest.mark.parametrize("write", [write_csv, lambda *arguments: write_parquet(*arguments, {})], ids=["csv", "parquet"])
def test_a_failed_write_keeps_its_errno(written, write, room_bytes):
    resource = pytest.importorskip("resource")
    columns = {"x": tensor_of(np.random.default_rng(0).standard_normal((1000, 30)))}
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            written(write, columns)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG


def test_parquet_goes_down_a_pipe():
    reading, writing = os.pipe()
    write_parquet(writing, {"x": tensor_of(np.arange(3))}, {})
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pq.ParquetFile(io.BytesIO(pipe.read())).read().to_pydict() == {"x": [0, 1, 2]}


IMPORTS = """
import contextlib, sys
import fusecli.files.tables.csv_header
assert "pyarrow" not in sys.modules
from fusecli.base.errors import FileError
from fusecli.files.source import Source
from fusecli.files.tables import csv_reader, csv_writer, parquet_writer
for path in sys.argv[1:]:
    with Source(path, "") as source, open(path + ".out", "wb") as out:
        csv_reader.read_csv(source, source.open(path))
        for name, column in source.tensors.items():
            with contextlib.suppress(FileError):
                csv_writer.write_csv(out.fileno(), {name: column.typed(), "text": column})
                parquet_writer.write_parquet(out.fileno(), {name: column.typed(), "text": column}, {})
assert "pandas" not in sys.modules
"""


def test_pandas_is_never_imported(tmp_path):
    tables = [*SAVED.values(), "a,b\n", "a,b\n,\n", "a;b;c;d;e;f\n1;true;1,234;'=a;5%;1e300\n2;true;NA;b;6%;1\n"]
    paths = [tmp_path / f"{number}.csv" for number in range(len(tables))]
    for path, content in zip(paths, tables, strict=True):
        path.write_bytes(content.encode())
    subprocess.run([sys.executable, "-c", IMPORTS, *paths], check=True, cwd=Path(__file__).parents[1])
