"""Each column of a Parquet or Arrow file is a tensor, and each batch of rows is decoded once."""

import datetime
import decimal
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusecli.base import limits
from fusecli.base.errors import FileError, InputError
from fusecli.files import pieces
from fusecli.files.arrow_columns import tensor_of_column
from fusecli.files.inputs import Input, open_input
from fusecli.files.tensors import RAGGED, RaggedTensor

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
FORMS = ["parquet", "file", "stream", "file-lz4", "stream-zstd"]
in_each_form = pytest.mark.parametrize("form", FORMS)
F32 = pa.float32()
X = np.arange(7 * 3 * 4, dtype="f4").reshape(7, 3, 4)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def decodes(monkeypatch):
    """Each piece, as often as it was decoded. Pieces are small, and a few fill the cache."""
    decoded, keep = [], pieces.Piece.keep
    monkeypatch.setattr(pieces.Piece, "keep", lambda piece, data: decoded.append(piece) or keep(piece, data))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    monkeypatch.setattr(pieces, "CACHE_BYTES", 1000)
    monkeypatch.setattr(pieces, "DOUBTFUL_PIECES", 0)
    return decoded


def lists(depth, item=F32):
    return reduce(lambda inner, _: pa.list_(inner), range(depth), item)


def save(form, columns, group_rows=3, **options):
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    if form == "parquet":
        pq.write_table(table, "x.parquet", row_group_size=group_rows, **options)
        return "x.parquet"
    kind, _, codec = form.partition("-")
    new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
    with new("x.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression=codec or None)) as writer:
        writer.write_table(table, group_rows)
    return "x.arrow"


def opened(path):
    return open_input(Input(path, "x"))


def ragged_rows(tensor, rows):
    addresses, steps = tensor.locate(np.array(rows, int))
    width = int(np.prod(tensor.shape[2:]))
    flat = np.empty(steps.sum() * width, tensor.dtype.storage)
    tensor.gather(addresses, flat, steps * width * tensor.dtype.itemsize)
    return [row.tolist() for row in np.split(flat.reshape(steps.sum(), *tensor.shape[2:]), steps.cumsum())[:-1]]


def as_lists(tensor):
    return ragged_rows(tensor, range(tensor.shape[0])) if isinstance(tensor, RaggedTensor) else tensor.values().tolist()


def loaded(path, name="x"):
    with opened(path) as source:
        return source.tensors[name].shape, as_lists(source.tensors[name])


STEPS = [[], [[1, 2], [3, 4]], [], [], [[5, 6]], [[7, 8], [9, 0], [1, 2]], []]
IDS = [[1, 2, 3], [], [4], [5, 6], [7], [8], [9, 9]]
COLUMNS = {
    "integers": (list(range(7)), pa.int16(), (7,)),
    "bools": ([True, False, False, True, True, False, True], pa.bool_(), (7,)),
    "fixed": (X[:, 0].tolist(), pa.list_(F32, 4), (7, 4)),
    "fixed integers": (X[:, 0].astype(int).tolist(), pa.list_(pa.uint8(), 4), (7, 4)),
    "fixed twice": (X.tolist(), pa.list_(pa.list_(F32, 4), 3), (7, 3, 4)),
    "fixed of variable": (X.tolist(), pa.list_(lists(1), 3), (7, 3, 4)),
    "vectors": (X[:, 0].tolist(), pa.large_list(pa.float64()), (7, 4)),
    "ids": (IDS, lists(1, pa.int32()), (7, RAGGED)),
    "masks": ([[id % 2 == 0 for id in ids] for ids in IDS], lists(1, pa.bool_()), (7, RAGGED)),
    "steps": (STEPS, lists(2), (7, RAGGED, 2)),
    "fixed steps": (STEPS, pa.large_list(pa.list_(pa.int64(), 2)), (7, RAGGED, 2)),
    "one step": (X[:, :1].tolist(), lists(2), (7, RAGGED, 4)),
    "no steps": ([[]] * 7, lists(2), (7, RAGGED, 0)),
    "maps": (X.reshape(7, 2, 3, 2).tolist(), lists(3), (7, 2, 3, 2)),
    "four levels": (X.reshape(7, 1, 2, 3, 2).tolist(), lists(4), (7, 1, 2, 3, 2)),
}


@pytest.mark.parametrize("form", [*FORMS, "memory"])
def test_shapes_and_values(form):
    table = pa.table({name: pa.array(values, type) for name, (values, type, _) in COLUMNS.items()})
    want = {name: (shape, values) for name, (values, _, shape) in COLUMNS.items()}
    if form == "memory":
        table = pa.concat_tables([table[:2], table[2:]])
        tensors = {name: tensor_of_column(name, table[name], "table") for name in table.column_names}
        assert {name: (tensor.shape, as_lists(tensor)) for name, tensor in tensors.items()} == want
        return
    with opened(save(form, table)) as source:
        assert {name: (tensor.shape, as_lists(tensor)) for name, tensor in source.tensors.items()} == want
        assert source.tensors["steps"].mean_steps == pytest.approx(1, abs=0.2)
    with opened(save(form, table[:0])) as source:
        assert all(as_lists(tensor) == [] for tensor in source.tensors.values())


@in_each_form
def test_each_type_of_number(form):
    names = ["float16", "float32", "float64", "int8", "int64", "uint16", "uint64"]
    with opened(save(form, {name: np.arange(7).astype(name) for name in names})) as source:
        for name, tensor in source.tensors.items():
            assert tensor.dtype.common_name == name and as_lists(tensor) == list(range(7))


@in_each_form
def test_a_leading_level_of_one_is_dropped(form):
    fixed = pa.array(X[:, None].tolist(), pa.list_(pa.list_(pa.list_(F32, 4), 3), 1))
    path = save(form, {"x": pa.array([[row] for row in STEPS], lists(3)), "fixed": fixed})
    assert loaded(path) == ((7, RAGGED, 2), STEPS) and loaded(path, "fixed") == (X.shape, X.tolist())


@in_each_form
def test_extension_types(form):
    def hugging_face(name, shape):
        extension = f"datasets.features.features.Array{len(shape)}DExtensionType"
        metadata = {"ARROW:extension:name": extension, "ARROW:extension:metadata": json.dumps([shape, "float32"])}
        return pa.field(name, lists(len(shape)), metadata=metadata)

    maps = X.reshape(7, 2, 3, 2)
    schema = pa.schema([hugging_face("a", [3, 4]), hugging_face("b", [None, 2]), hugging_face("c", [2, 3, 2])])
    table = pa.table([X.tolist(), STEPS, maps.tolist()], schema=schema)
    for name, permutation in (("plain", None), ("permuted", [2, 0, 1])):
        type = pa.fixed_shape_tensor(F32, [2, 3, 2], permutation=permutation)
        storage = pa.array(X.reshape(7, -1).tolist(), type.storage_type)
        table = table.append_column(name, pa.ExtensionArray.from_storage(type, storage))
    path = save(form, table)
    assert loaded(path, "a") == (X.shape, X.tolist()) and loaded(path, "b") == ((7, RAGGED, 2), STEPS)
    assert loaded(path, "c") == loaded(path, "plain") == (maps.shape, maps.tolist())
    assert loaded(path, "permuted") == ((7, 2, 2, 3), maps.transpose(0, 3, 1, 2).tolist())


@in_each_form
def test_text(form):
    texts = pa.array(["007", None, "né", "007", "longer than twelve bytes"])
    noon = datetime.datetime(2024, 2, 29, 12, 0, 5)
    columns = {"features": X[:5, 0].tolist(), "plain": texts, "large": texts.cast(pa.large_string())}
    columns |= {"coded": texts.dictionary_encode(), "in": pa.StructArray.from_arrays([texts], ["struct"])}
    if form != "parquet":
        columns["view"] = texts.cast(pa.string_view())
    times = {"date": [noon.date()], "time": [noon.time()], "when": [noon], "fine": [noon.replace(microsecond=5000)]}
    with opened(save(form, columns | {name: [*one, None, *one * 3] for name, one in times.items()})) as source:
        got = {name: as_lists(tensor) for name, tensor in source.tensors.items() if tensor.dtype.kind == "text"}
    assert [got.pop(name)[:2] for name in times] == [
        [text, b""] for text in (b"2024-02-29", b"12:00:05", b"2024-02-29 12:00:05", b"2024-02-29 12:00:05.005000")
    ]
    assert list(got.values()) == [[b"007", b"", "né".encode(), b"007", b"longer than twelve bytes"]] * (
        len(columns) - 1
    )


@in_each_form
def test_structs_other_types_and_metadata(form):
    others = {
        "binary": pa.array([b"\0"] * 7),
        "map": pa.array([[("a", 1.0)]] * 7, pa.map_(pa.string(), F32)),
        "words": pa.array([["a"]] * 7),
        "records": pa.array([[{"a": 1, "b": 2.0}]] * 7),
        "price": pa.array([decimal.Decimal("1.5")] * 7),
        "null": pa.nulls(7),
    }
    if form != "parquet":
        others["union"] = pa.UnionArray.from_sparse(pa.array([0] * 7, pa.int8()), [pa.array(range(7))])
        others["runs"] = pa.RunEndEncodedArray.from_arrays([7], [1])
    structs = [{"image": {"bytes": b"", "size": row}, "ids": ids} for row, ids in enumerate(IDS)]
    columns = {"s": structs, "a.b": pa.array([5, 6] * 3 + [5]).dictionary_encode(), "__index_level_0__": range(7)}
    table = pa.table(others | columns, metadata={"fusecli": '{"format": 1}', "huggingface": "{}"})
    with opened(save(form, table)) as source:
        assert source.metadata == {"fusecli": '{"format": 1}'}
        listed = [name for name, tensor in source.tensors.items() if tensor.dtype.kind == "object"]
        assert listed == [*others, "s.image.bytes"]
        assert {name: as_lists(tensor) for name, tensor in source.tensors.items() if name not in listed} == {
            "s.image.size": list(range(7)),
            "s.ids": IDS,
            "a.b": [5, 6] * 3 + [5],
            "__index_level_0__": list(range(7)),
        }


@in_each_form
def test_nulls_that_have_a_meaning(form):
    path = save(form, {"x": [[None, 0, 1], [], [0, None]], "score": [1, None, 2.5], "s": [{"a": 1.0}, None, {}]})
    assert loaded(path) == ((3, RAGGED), [[-1, 0, 1], [], [0, -1]])
    np.testing.assert_array_equal(loaded(path, "score")[1], [1, np.nan, 2.5])
    np.testing.assert_array_equal(loaded(path, "s.a")[1], [1, np.nan, np.nan])


@in_each_form
@pytest.mark.parametrize(
    ("good", "bad", "type", "fault"),
    [
        (1, None, pa.int64(), "a null"),
        (True, None, pa.bool_(), "a null"),
        ([1, 2], None, lists(1), "a null"),
        ([1, 2], [1, None], lists(1), "a null"),
        ([1, 2], None, lists(1, pa.int8()), "a null"),
        ([1, 2], [None], lists(1, pa.uint8()), "a null"),
        ([[1, 2]], [[1, 2], None], lists(2), "a null"),
        ([[1, 2]], [[1, 2], [3, None]], lists(2, pa.int8()), "a null"),
        ([1, 2], [1, 2, 3], lists(1), "a list of 3 items"),
        ([1, 2], [], lists(1), "a list of 0 items"),
        ([[1, 2]] * 3, [[1, 2], [3]], lists(2), "a list of 1 item"),
        ([[[1, 2]]], [[[1, 2]]] * 2, lists(3), "a list of 2 items"),
        ([[[1]] * 2] * 2, [[[1]] * 2, [[1]] * 3], lists(3), "a list of 3 items"),
    ],
)
def test_a_fault_names_its_column_and_row(form, good, bad, type, fault):
    path = save(form, {"x": pa.array([*[good] * 5, bad, good], type), "y": range(7)})
    assert loaded(path, "y") == ((7,), list(range(7)))
    with pytest.raises(InputError, match=f"{path}: x has {fault} in row 5"):
        loaded(path)


@in_each_form
def test_a_null_in_the_first_row_or_in_a_struct(form):
    path = save(form, {"x": [None, [1.0, 2.0]], "s": [{"a": [1]}, None]})
    for name, row in (("x", 0), ("s.a", 1)):
        with pytest.raises(InputError, match=f"{name} has a null in row {row}"):
            loaded(path, name)


@in_each_form
def test_dense_is_checked(form):
    with opened(save(form, {"even": X.tolist(), "ids": IDS, "steps": STEPS, "none": [[1][:0] for _ in X]})) as source:
        assert np.array_equal(source.tensors["even"].dense().values(), X)
        with pytest.raises(InputError, match="ids has a list of 0 items in row 1, where others have 3"):
            source.tensors["ids"].dense().values()
        with pytest.raises(InputError, match="steps has a list of 2 items in row 1"):
            source.tensors["steps"].dense()


def ragged_column(steps):
    rows = [np.arange(count * 3).reshape(-1, 3) + 100 * row for row, count in enumerate(steps)]
    return [row.tolist() for row in rows], pa.array([row.tolist() for row in rows], lists(2))


@settings(seeded, max_examples=80)
@given(data=st.data(), form=st.sampled_from(FORMS), steps=st.lists(st.integers(0, 6), max_size=40))
def test_no_order_decodes_more_than_twice(data, form, steps, decodes, monkeypatch):
    want, column = ragged_column([*steps, 1])
    monkeypatch.setattr(pieces, "CACHE_BYTES", data.draw(st.sampled_from([0, 300, 10_000])))
    monkeypatch.setattr(pieces, "PAUSED_BYTES", data.draw(st.sampled_from([0, 1 << 30])))
    monkeypatch.setattr(pieces, "HEAVY_BYTES", data.draw(st.sampled_from([1, 1 << 30])))
    blocks = data.draw(st.lists(st.lists(st.integers(0, len(steps)), max_size=8), max_size=10))
    path = save(form, {"x": column}, data.draw(st.integers(1, 41)))
    decodes.clear()
    with opened(path) as source, ThreadPoolExecutor(data.draw(st.sampled_from([1, 5]))) as pool:
        for _ in range(3):
            got = pool.map(lambda rows: ragged_rows(source.tensors["x"], rows), blocks)
            assert list(got) == [[want[row] for row in rows] for rows in blocks]
            assert as_lists(source.tensors["x"]) == want
    assert max(Counter(decodes).values()) <= 2


@in_each_form
@pytest.mark.parametrize("group_rows", [7, 60])
@pytest.mark.parametrize("located_first", [False, True])
def test_ascending_blocks_of_several_columns_decode_once(form, group_rows, located_first, decodes):
    want, column = ragged_column([1 + row % 5 for row in range(60)])
    with opened(save(form, dict.fromkeys("abc", column), group_rows)) as source:
        if located_first:
            assert source.tensors["a"].locate(np.arange(60, dtype="u1").reshape(2, 30))[1][1, :3].tolist() == [1, 2, 3]
        for start in range(0, 60, 4):
            for tensor in source.tensors.values():
                assert ragged_rows(tensor, range(start, start + 4)) == want[start : start + 4]
    # Batches share an offset, so the pieces of a compressed buffer of offsets may be wanted again once used up.
    longest = max(len(piece.decoder.pieces) for piece in decodes)
    assert {count for piece, count in Counter(decodes).items() if len(piece.decoder.pieces) > longest // 2} == {1}


def test_only_what_is_needed_is_decoded(decodes):
    want, column = ragged_column([8] * 60)
    with opened(save("parquet", {"x": column, "y": column}, 20)) as source:
        assert not decodes
        assert ragged_rows(source.tensors["x"], [22]) == [want[22]]
    assert len(decodes) == 3


@pytest.mark.parametrize("form", ["file", "stream"])
def test_an_uncompressed_batch_is_read_only_where_it_is_needed(form, monkeypatch):
    vectors, sizes, preadv = np.arange(100_000, dtype="f4"), [], os.preadv
    path = save(form, {"x": pa.FixedSizeListArray.from_arrays(vectors, 1000), "id": ["a"] * 100}, 100)
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(len(call[1][0])) or preadv(*call))
    with opened(path) as source:
        assert as_lists(source.tensors["id"]) == [b"a"] * 100
        assert source.tensors["x"].read((slice(99, 100), slice(998, 1000))).tolist() == [[99_998, 99_999]]
    assert sum(sizes) < 5000


@in_each_form
def test_a_cut_file_is_called_truncated(form):
    path = save(form, {"x": X.tolist()})
    content = Path(path).read_bytes()
    for length in (*range(1, len(content), 29), *range(len(content) - 12, len(content))):
        Path(path).write_bytes(content[:length])
        with pytest.raises(FileError, match=f"{path}: truncated"):
            opened(path)
    Path(path).write_bytes(content)
    with opened(path) as source, pytest.raises(FileError, match="truncated"):
        os.truncate(path, len(content) // 3)
        as_lists(source.tensors["x"])


def test_a_damaged_parquet_page():
    path = save("parquet", {"x": X.ravel()}, 100, compression="none", write_page_checksum=True)
    Path(path).write_bytes(Path(path).read_bytes().replace(X[1].tobytes(), X[2].tobytes()))
    with pytest.raises(FileError, match=r"x\.parquet: .*damaged"):
        loaded(path)


@pytest.mark.parametrize("offsets", [[0, 3, 2, 6], [0, 2, 4, 600], [-4, 2, 4, 6]])
def test_damaged_offsets(offsets):
    path = Path(save("stream", {"x": [[1, 2]] * 3}))
    path.write_bytes(path.read_bytes().replace(np.int32([0, 2, 4, 6]).tobytes(), np.int32(offsets).tobytes()))
    with pytest.raises(FileError, match="damaged"):
        loaded(path.name)


def test_a_second_stream_in_a_file_is_not_dropped():
    path = Path(save("stream", {"x": [1]}))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(FileError, match="more data follows"):
        opened(path.name)


@pytest.mark.parametrize("form", ["parquet", "file-zstd"])
@pytest.mark.parametrize(
    ("limit", "value", "columns"),
    [
        ("TENSORS", 2, {"a": [1], "b": [1], "c": [1]}),
        ("NESTING", 2, {"a": [{"b": {"c": {"d": 1}}}]}),
        ("HEADER_BYTES", 16, {"a": [1]}),
        ("EXPANSION_FLOOR_BYTES", 1 << 20, dict.fromkeys("ab", np.zeros(100_000))),
        ("EXPANSION_FLOOR_BYTES", 1 << 20, {"x": ["a" * 2000, *[""] * 2000]}),
    ],
)
def test_limits(form, limit, value, columns, monkeypatch):
    path = save(form, columns, 100_000)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(FileError, match="the limit of"):
        loaded(path)


SCRIPT = """
import os, sys, threading
from fusecli.files import pieces
from fusecli.files.inputs import Input, open_input

pieces.HEAVY_BYTES = 1

def read():
    for path in sys.argv[1:]:
        with open(path, "rb") as spool, open_input(Input("-", "stdin", spool.fileno())) as source:
            assert source.tensors["x"].dense().values().sum() == 3486 and source.tensors["id"].values()[6] == b"g"
            assert os.lseek(spool.fileno(), 0, os.SEEK_CUR) == 0

read()
assert threading.active_count() == 1
assert not {"pandas", "pyarrow.compute", "pyarrow.dataset", "pyarrow.fs", "h5py"} & set(sys.modules)
if not os.fork():
    read()
    os._exit(0)
sys.exit(os.wait()[1])
"""


def test_spools_are_read_with_few_imports_and_again_after_a_fork():
    columns = {"x": X.tolist(), "id": pa.array("abcdefg").dictionary_encode()}
    paths = [os.path.abspath(save(form, columns)) for form in ("parquet", "file-lz4")]
    subprocess.run([sys.executable, "-c", SCRIPT, *paths], check=True, cwd=Path(__file__).parent.parent, timeout=60)
