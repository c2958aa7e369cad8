"""NumPy's files are streamed, and the pieces of a compressed member are decoded once."""

import os
import subprocess
import sys
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.files import numpy_reader, pieces
from fusecli.files.inputs import Input, open_input

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
X = np.random.default_rng(0).standard_normal((4, 30, 8)).astype("f4")
WRITERS = {"x.npy": np.save, "x.npz": np.savez, "compressed.npz": np.savez_compressed}
in_each_file = pytest.mark.parametrize("path", WRITERS)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def decodes(monkeypatch):
    """Each piece, as often as it was decoded. Pieces are small, and four of them fill the cache."""
    decoded, keep = [], pieces.Piece.keep
    monkeypatch.setattr(pieces.Piece, "keep", lambda piece, data: decoded.append(piece) or keep(piece, data))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    monkeypatch.setattr(pieces, "CACHE_BYTES", 400)
    return decoded


@pytest.fixture
def spills(monkeypatch):
    spilled, spill = [], pieces.FileCache.spill
    monkeypatch.setattr(pieces.FileCache, "spill", lambda cache, data: spilled.append(data) or spill(cache, data))
    return spilled


def save(path, values=X):
    WRITERS[path](path, values)
    return path


def opened(path):
    return open_input(Input(path, "arr_0"))


def loaded(path):
    with opened(path) as source:
        return source.tensors["arr_0"].values()


def step(source, layer, row, width=8):
    return source.tensors["arr_0"].read((slice(layer, layer + 1), slice(row, row + 1), slice(0, width)))[0, 0]


@in_each_file
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", ">i8", "?"])
def test_any_order_of_axes_and_bytes(path, dtype, order, decodes):
    values = np.array(X, dtype, order=order)
    assert np.array_equal(loaded(save(path, values)), values)


@in_each_file
@pytest.mark.parametrize("values", [np.float32(2), np.empty((0, 3), "f4"), np.ones((1,) * 40)])
def test_scalars_empty_arrays_and_long_headers(path, values):
    np.testing.assert_array_equal(loaded(save(path, values)), values, strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_npy_version(version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, X, version)
    with opened("x.npy") as source:
        assert np.array_equal(source.tensors["arr_0"].values(), X)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_other_zip_writers(compression):
    with zipfile.ZipFile("x.npz", "w", compression) as archive:
        archive.write(save("x.npy"), "arr_0.npy")
        archive.writestr("notes.txt", "made on Monday")
    assert np.array_equal(loaded("x.npz"), X)


@in_each_file
def test_strings(path):
    for texts in (["007", "", "a b"], ["né", "日本"], []):
        encoded = [text.encode() for text in texts]
        for values in (np.array(texts, "U"), np.array(texts, ">U4"), np.array(encoded, "S")):
            assert loaded(save(path, values)).tolist() == encoded
    with opened(save(path, np.array("é"))) as source:
        assert source.tensors["arr_0"].values().tolist() == "é".encode()


@in_each_file
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.array([{"seed": 1}, None]), "object"),
        (np.array([["a"], ["b"]]), "object"),
        (np.zeros(2, "i4,i4"), "object"),
        (np.zeros(2, "i4,f4"), "unsupported"),
        (np.zeros(2, [("id", "O"), ("inner", [("vector", "f2", 3)])]), "unsupported"),
        (np.zeros(2, "V2"), "unsupported"),
    ],
)
def test_arrays_that_are_only_listed(path, values, kind):
    with opened(save(path, values)) as source:
        assert (source.tensors["arr_0"].dtype.kind, source.tensors["arr_0"].shape) == (kind, values.shape)


def test_members_that_are_stored_or_unread_are_not_decoded(decodes):
    loaded(save("x.npz"))
    opened(save("compressed.npz")).close()
    assert not decodes


@pytest.mark.parametrize("width", [8, 2], ids=["whole", "in part"])
def test_one_ascending_pass_decodes_once_and_spills_little(width, decodes, spills, monkeypatch):
    monkeypatch.setattr(pieces, "DOUBTFUL_PIECES", 3)
    with opened(save("compressed.npz")) as source:
        steps = [step(source, layer, row, width) for layer, row in np.ndindex(4, 30)]
    assert np.array_equal(steps, X[..., :width].reshape(120, -1))
    assert set(Counter(decodes).values()) == {1}
    assert len(spills) == (0 if width == 8 else 4)  # the doubtful pieces, and one that holds only the header


def test_a_piece_waits_for_a_slow_thread(decodes):
    with opened(save("compressed.npz")) as source:
        for layer, row in sorted(np.ndindex(4, 30), key=lambda place: place[1] % 3 == 0):
            assert np.array_equal(step(source, layer, row), X[layer, row])
    assert set(Counter(decodes).values()) == {1}


@pytest.mark.parametrize("paused_bytes", [0, 1 << 30])
def test_layers_that_are_read_side_by_side_are_decoded_once(paused_bytes, decodes, monkeypatch):
    monkeypatch.setattr(pieces, "PAUSED_BYTES", paused_bytes)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 64)
    monkeypatch.setattr(pieces, "CACHE_BYTES", 128)
    with opened(save("compressed.npz")) as source:
        assert np.array_equal([[step(source, layer, row) for layer in range(4)] for row in range(30)], X.swapaxes(0, 1))
    assert set(Counter(decodes).values()) == {1}


@settings(seeded, max_examples=40)
@given(
    places=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 29)), min_size=1, max_size=60),
    threads=st.sampled_from([1, 6]),
    cache_bytes=st.sampled_from([0, 400, 2000]),
    paused_bytes=st.sampled_from([0, 1 << 30]),
)
def test_no_order_decodes_more_than_twice(places, threads, cache_bytes, paused_bytes, decodes, monkeypatch):
    monkeypatch.setattr(pieces, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(pieces, "PAUSED_BYTES", paused_bytes)
    monkeypatch.setattr(pieces, "DOUBTFUL_PIECES", 2)
    decodes.clear()
    with opened(save("compressed.npz")) as source, ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            assert np.array_equal(list(pool.map(lambda at: step(source, *at), places)), [X[at] for at in places])
            assert np.array_equal(source.tensors["arr_0"].values(), X)
            assert pieces._memory.nbytes <= max(cache_bytes, 100)
    assert max(Counter(decodes).values()) <= 2 and not pieces._memory.paused


def test_all_files_share_one_budget(decodes):
    with opened(save("compressed.npz")) as first, opened("compressed.npz") as second:
        assert np.array_equal(first.tensors["arr_0"].values(), second.tensors["arr_0"].values())
        assert 0 < pieces._memory.nbytes <= 400
    assert pieces._memory.nbytes == 0


def with_wrong_checksum(path):
    np.random.default_rng(0).shuffle(values := np.tile(X, (10, 1, 1)))
    content = bytearray(Path(save(path, values)).read_bytes())
    content[content.rindex(b"PK\1\2") + 16] ^= 0xFF
    Path(path).write_bytes(content)
    return path


@pytest.mark.parametrize("path", ["x.npz", "compressed.npz"])
def test_a_wrong_checksum_is_found_however_little_is_read(path, decodes):
    with pytest.raises(FileError, match=f"{path}: .*damaged.*CRC"):
        loaded(with_wrong_checksum(path))
    with pytest.raises(FileError, match=f"{path}: .*damaged.*CRC"), opened(path) as source:
        step(source, 0, 0)


def test_a_large_stored_member_is_read_without_its_checksum(monkeypatch):
    monkeypatch.setattr(numpy_reader, "CHECKED_BYTES", 1000)
    assert loaded(with_wrong_checksum("x.npz")).shape == (40, 30, 8)


@in_each_file
def test_a_cut_file_is_called_truncated(path):
    content = Path(save(path)).read_bytes()
    for length in (*range(1, 140, 3), *range(len(content) - 90, len(content), 7)):
        Path(path).write_bytes(content[:length])
        with pytest.raises(FileError, match="truncated"):
            loaded(path)
    with opened(save(path)) as source, pytest.raises(FileError, match="truncated while it was being read"):
        os.truncate(path, 500)
        source.tensors["arr_0"].values()


def test_damaged_headers_and_appended_arrays():
    content = Path(save("x.npy")).read_bytes()
    for changed, message in [
        (content.replace(b"descr", b"dxscr"), "damaged"),
        (content.replace(b"(4, 30", b"(-4,30"), "damaged"),
        (content * 2, "several np.save calls"),
    ]:
        Path("x.npy").write_bytes(changed)
        with pytest.raises(FileError, match=message):
            loaded("x.npy")
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("arr_0.npy", content[:-4])
    with pytest.raises(FileError, match="shorter than its shape"):
        loaded("x.npz")


def test_limits(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR_BYTES", 1 << 20)
    with pytest.raises(FileError, match=f"limit of {limits.EXPANSION} times"):
        opened(save("compressed.npz", np.zeros(1 << 20, "f4")))
    monkeypatch.setattr(limits, "TENSORS", 2)
    np.savez("x.npz", X, X, X)
    with pytest.raises(FileError, match="limit of 2"):
        opened("x.npz")


def test_a_spool_keeps_its_position():
    with open(save("compressed.npz"), "rb") as spool, open_input(Input("-", "stdin", spool.fileno())) as source:
        assert np.array_equal(source.tensors["arr_0"].values(), X)
        assert os.lseek(spool.fileno(), 0, os.SEEK_CUR) == 0


def test_an_npy_file_does_not_import_zipfile():
    script = (
        "import sys; from fusecli.files.inputs import *; sys.modules['zipfile'] = None;"
        f"open_input(Input({os.path.abspath(save('x.npy'))!r}, 'x')).tensors['x'].values()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent.parent)
