"""HDF5 files give what h5py gives, and each chunk is decoded once."""

import gc
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.files import hdf5_reader, pieces, tiles
from fusecli.files.inputs import Input, open_input
from fusecli.files.scratch import ScratchFile

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf", "shuffle": True},
    {"compression": "gzip", "fletcher32": True},
]


def numbers(*shape, dtype="f4"):
    return np.random.default_rng(0).integers(0, 2000, shape).astype(dtype)


X = numbers(12, 5, 6)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(hdf5_reader, "SMALL_BYTES", 0)


@pytest.fixture
def decodes(monkeypatch):
    """How often each tile was decoded."""
    boxes, read_box = [], hdf5_reader._Datasets._read_box

    def counting(self, path, element, index, box):
        boxes.append((path, str(box)))
        return read_box(self, path, element, index, box)

    monkeypatch.setattr(hdf5_reader._Datasets, "_read_box", counting)
    return boxes


def budget(monkeypatch, piece_bytes, cache_bytes):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(pieces, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(pieces, "DOUBTFUL_PIECES", 0)
    monkeypatch.setattr(tiles, "_SLIVER_BYTES", 0)


def save(values=X, file_options=None, **options):
    with h5py.File("x.h5", "w", **file_options or {}) as file:
        file.create_dataset("x", data=values, **options)


def opened(spool=None):
    return open_input(Input("x.h5", "x", spool))


def loaded(name="x"):
    with opened() as source:
        return source.tensors[name].values()


def listing():
    with opened() as source:
        return {name: (tensor.dtype.kind, tensor.shape) for name, tensor in source.tensors.items()}


def rows(tensor, start, stop):
    return tensor.read((slice(start, stop), *(slice(0, length) for length in tensor.shape[1:])))


@settings(seeded, max_examples=150)
@given(data=st.data())
def test_any_box_of_any_chunking(data, monkeypatch, decodes):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    chunks = tuple(data.draw(st.sampled_from([1, length]) | st.integers(1, length)) for length in shape)
    maxshape = tuple(data.draw(st.sampled_from([length, length + 7, None])) for length in shape)
    values = numbers(*shape, dtype=data.draw(st.sampled_from(["f2", ">f4", "f8", "u1", ">i2", "?"])))
    file_options = {"libver": data.draw(st.sampled_from(["earliest", "latest"]))}
    save(values, file_options, chunks=chunks, maxshape=maxshape, **data.draw(st.sampled_from(FILTERS)))
    budget(monkeypatch, data.draw(st.sampled_from([1, 50, 1000])), data.draw(st.sampled_from([0, 200, 10_000])))
    monkeypatch.setattr(hdf5_reader, "SMALL_BYTES", data.draw(st.sampled_from([0, 0, 0, 1000])))
    monkeypatch.setattr(tiles, "_SLIVER_BYTES", data.draw(st.sampled_from([0, 0, 1000])))
    decodes.clear()
    with opened() as source:
        for _ in range(4):
            starts = [data.draw(st.integers(0, length - 1)) for length in shape]
            box = tuple(slice(at, data.draw(st.integers(at + 1, n))) for at, n in zip(starts, shape, strict=True))
            assert np.array_equal(source.tensors["x"].read(box), values[box])
        assert np.array_equal(source.tensors["x"].values(), values)
    assert max(Counter(decodes).values(), default=0) <= 2


@settings(seeded, max_examples=100)
@given(data=st.data())
def test_any_runs_of_bytes_of_any_chunking(data, monkeypatch):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    values = numbers(*shape)
    save(values, chunks=tuple(data.draw(st.integers(1, length)) for length in shape), compression="gzip")
    budget(monkeypatch, data.draw(st.sampled_from([1, 50, 1000])), 10_000)
    starts = data.draw(st.lists(st.integers(0, values.nbytes - 1), min_size=1, max_size=5))
    longest = data.draw(st.sampled_from([4, values.strides[0], values.nbytes]))
    sizes = [data.draw(st.integers(1, min(longest, values.nbytes - start))) for start in starts]
    with opened() as source:
        source.tensors["x"].store.read_runs(starts, sizes, found := memoryview(bytearray(sum(sizes))))
    assert found == b"".join(values.tobytes()[start:][:size] for start, size in zip(starts, sizes, strict=True))


def test_the_real_steps_of_neighbouring_rows_take_one_visit_to_each_tile(monkeypatch):
    save(chunks=(12, 5, 2))
    budget(monkeypatch, 1, 10_000)
    visits, copy = [], tiles._copy
    monkeypatch.setattr(tiles, "_copy", lambda piece, *where: visits.append(piece) or copy(piece, *where))
    lengths = np.arange(12) % 4 + 1
    found = np.empty((lengths.sum(), 6), "f4")
    with opened() as source:
        source.tensors["x"].gather(np.arange(12) * X.strides[0], found.ravel(), lengths * X.strides[1])
    assert np.array_equal(found, X[np.arange(5) < lengths[:, None]]) and len(visits) == 3


@pytest.mark.parametrize("filters", FILTERS[:2])
def test_an_unlimited_axis_that_is_not_the_first(filters):
    save(X, {"libver": "latest"}, chunks=(1, 1, 6), maxshape=(12, None, 6), **filters)
    assert np.array_equal(loaded(), X)


def test_rows_as_clam_appends_them_are_read_in_place(decodes, monkeypatch):
    values, calls, preadv = numbers(300, 64), [], os.preadv
    with h5py.File("x.h5", "w") as file:
        for name, width in (("features", 64), ("coords", 2)):
            file.create_dataset(name, (0, width), "f4", chunks=(1, width), maxshape=(None, width))
        for start in range(0, 300, 100):
            for dataset in file.values():
                dataset.resize(start + 100, 0)
                dataset[start:] = values[start : start + 100, : dataset.shape[1]]
                file.flush()
    with opened() as source:
        assert np.array_equal(source.tensors["coords"].values(), values[:, :2])
        rows(source.tensors["features"], 0, 1)
        monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or preadv(*arguments))
        assert np.array_equal(source.tensors["features"].values(), values)
    assert not decodes and len(calls) < 30


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("cache_bytes", [1000, 100_000])
@pytest.mark.parametrize("filters", FILTERS)
def test_ascending_blocks_decode_each_tile_once(filters, cache_bytes, threads, monkeypatch, decodes):
    values = numbers(64, 4, 32)
    save(values, chunks=(32, 2, 4), **filters)
    budget(monkeypatch, 2048, cache_bytes)
    with opened() as source, ThreadPoolExecutor(threads) as pool:
        for slab in (0, 32):
            blocks = pool.map(lambda start: rows(source.tensors["x"], start, start + 2), range(slab, slab + 32, 2))
            assert np.array_equal(np.concatenate(list(blocks)), values[slab : slab + 32])
    assert list(Counter(decodes).values()) == [1] * 16


def test_layers_that_are_read_side_by_side_are_decoded_once(monkeypatch, decodes):
    values = numbers(6, 24, 4, 8)
    save(values, chunks=(2, 8, 2, 8), compression="gzip")
    budget(monkeypatch, 1024, 2048)
    with opened() as source:
        for row, layer in np.ndindex(24, 6):
            box = (slice(layer, layer + 1), slice(row, row + 1), slice(0, 4), slice(0, 8))
            assert np.array_equal(source.tensors["x"].read(box), values[box])
    assert set(Counter(decodes).values()) == {1}


def test_the_room_of_spilled_tiles_is_used_again(monkeypatch):
    values, ends, write = numbers(160, 64), [], ScratchFile.write
    save(values, chunks=(16, 8), compression="gzip")
    budget(monkeypatch, 512, 1024)
    monkeypatch.setattr(ScratchFile, "write", lambda *call: ends.append(call[1] + len(call[2])) or write(*call))
    with opened() as source:
        assert np.array_equal([rows(source.tensors["x"], row, row + 1)[0] for row in range(160)], values)
    assert len(ends) >= 60 and max(ends) <= values[:16].nbytes


def test_shuffled_rows_come_from_a_row_major_copy(monkeypatch, decodes):
    values, order = numbers(160, 64), np.random.default_rng(0).permutation(160)
    save(values, chunks=(16, 8), compression="gzip")
    budget(monkeypatch, 512, 1024)
    monkeypatch.setattr(tiles, "_SLIVER_BYTES", 64)
    monkeypatch.setattr(tiles, "_COVER_BYTES", 1024)
    with opened() as source:
        source.tensors["x"].gather(order * 256, (got := np.empty_like(values)).ravel(), np.full(160, 256))
        assert np.array_equal(got, values[order]) and max(Counter(decodes).values()) <= 2
        monkeypatch.setattr(pieces.Piece, "fetch", None)
        assert np.array_equal(source.tensors["x"].values(), values)


def test_only_the_tiles_that_are_read_are_decoded(monkeypatch, decodes):
    with h5py.File("x.h5", "w") as file:
        for name in "xy":
            file.create_dataset(name, data=X, chunks=(12, 1, 6), compression="gzip")
    budget(monkeypatch, 1, 10_000)
    with opened() as source:
        assert np.array_equal(source.tensors["x"].read((slice(3, 4), slice(4, 5), slice(0, 6))), X[3:4, 4:])
    assert len(decodes) == 1


def test_closing_frees_the_cache_and_the_temporary_file(monkeypatch):
    save(chunks=(12, 1, 2), compression="gzip")
    budget(monkeypatch, 1, 200)
    gc.collect()
    descriptors, cached_bytes = len(os.listdir("/dev/fd")), pieces._memory.nbytes
    with opened() as source:
        rows(source.tensors["x"], 0, 1)
        assert len(os.listdir("/dev/fd")) == descriptors + 2
    assert len(os.listdir("/dev/fd")) == descriptors and pieces._memory.nbytes <= cached_bytes


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", ">f8", "i1", ">u4", "i8", "?"])
@pytest.mark.parametrize("options", [{}, {"chunks": (1, 5, 6)}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("userblock", [0, 512])
def test_types_with_and_without_a_userblock(dtype, options, userblock):
    values = (X % 100).astype(dtype)
    save(values, {"userblock_size": userblock}, **options)
    with opened() as source:
        assert source.tensors["x"].dtype.common_name == values.dtype.name
        assert np.array_equal(source.tensors["x"].values(), values)


def test_compact_datasets_scalars_and_empty_ones():
    with h5py.File("x.h5", "w") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=X, dcpl=compact)
        file.create_dataset("unwritten", (), "i4", fillvalue=7)
        file.update(scalar=2.5, empty=np.empty((0, 3), "f4"), nothing=h5py.Empty("f4"))
    assert np.array_equal(loaded("compact"), X) and loaded("empty").shape == (0, 3)
    assert loaded("scalar") == 2.5 and loaded("unwritten") == 7 and listing()["nothing"] == ("object", ())


def test_numbers_that_the_library_must_convert():
    bfloat16 = h5py.h5t.IEEE_F32LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_precision(16)
    bfloat16.set_size(2)
    shifted = h5py.h5t.STD_I16LE.copy()
    shifted.set_precision(12)
    shifted.set_offset(2)
    with h5py.File("x.h5", "w") as file:
        for name, stored in ((b"brain", bfloat16), (b"shifted", shifted)):
            dataset = h5py.h5d.create(file.id, name, stored, h5py.h5s.create_simple(X.shape))
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, X % 100)
    assert np.array_equal(loaded("brain"), X % 100) and np.array_equal(loaded("shifted"), X % 100)


@pytest.mark.parametrize("options", [{}, *({"chunks": (2, 5, 6), **filters} for filters in FILTERS)], ids=str)
@pytest.mark.parametrize("written", [0, 3])
def test_what_was_never_written_is_the_fill_value(options, written):
    with h5py.File("x.h5", "w", userblock_size=0 if options else 512) as file:
        file.create_dataset("x", X.shape, ">f4", fillvalue=-5, **options)[:written] = X[:written]
    assert np.array_equal(loaded(), np.where(np.arange(12)[:, None, None] < written, X, -5))


def test_a_chunk_that_skipped_its_filter():
    save(chunks=(6, 5, 6), compression="gzip")
    with h5py.File("x.h5", "a") as file:
        file["x"].id.write_direct_chunk((6, 0, 0), X[6:].tobytes(), filter_mask=1)
    assert np.array_equal(loaded(), X)


def test_strings():
    texts = ["007", "", "né"]
    encoded = [text.encode() for text in texts]
    with h5py.File("x.h5", "w") as file:
        file.update(variable=texts, fixed=np.array(encoded), one="é", grid=[texts, texts], none=np.empty(0, "S3"))
        file.create_dataset("chunked", data=texts * 1000, chunks=(1,), compression="gzip")
        file.create_dataset("half", (3,), h5py.string_dtype(), chunks=(1,))[1] = "a"
    assert loaded("variable").tolist() == loaded("fixed").tolist() == encoded
    assert loaded("chunked").tolist() == encoded * 1000 and loaded("half").tolist() == [b"", b"a", b""]
    assert loaded("one").tolist() == "é".encode() and loaded("none").shape == (0,)
    assert listing()["grid"] == ("object", (2, 3))


def test_names_attributes_and_other_types():
    with h5py.File("x.h5", "w") as file:
        file["a/b/c"] = file["sp|P1 é.1"] = file[b"\xff"] = X
        file["type"] = np.dtype("f4")
        file.update(records=np.zeros(2, "i4,f4"), pairs=np.zeros(2, "i4,i4"), complex=np.zeros(2, "c16"))
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
        file.create_dataset("vectors", (2,), "3f4")
        file.attrs.update(model="uni", fixed=np.bytes_("é".encode()), size=256, zoom=0.5, array=X, no=h5py.Empty("f4"))
    assert listing() == {
        **dict.fromkeys(["a.b.c", "sp|P1 é.1", "\udcff"], ("float", X.shape)),
        **dict.fromkeys(["records", "complex", "ragged", "vectors"], ("unsupported", (2,))),
        "pairs": ("object", (2,)),
    }
    with opened() as source:
        assert source.metadata == {"model": "uni", "fixed": "é", "size": "256", "zoom": "0.5"}


def test_nothing_leads_to_another_file():
    with h5py.File("other.h5", "w") as file:
        file["group/x"] = X
    layout = h5py.VirtualLayout(X.shape, "f4")
    layout[:] = h5py.VirtualSource("other.h5", "group/x", X.shape)
    with h5py.File("x.h5", "w") as file:
        file.update(external=h5py.ExternalLink("other.h5", "group"), through=h5py.SoftLink("/external/x"))
        file["broken"] = h5py.SoftLink("/gone")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("stored", data=X, external="raw.bin")
    assert listing() == {
        **dict.fromkeys(["external", "through", "broken"], ("unsupported", ())),
        **dict.fromkeys(["virtual", "stored"], ("unsupported", X.shape)),
    }


def test_links_within_the_file_and_cycles():
    with h5py.File("x.h5", "w") as file:
        file["g/x"] = X
        file.update({"alias": h5py.SoftLink("/g/x"), "g/up": file["/"], "g/soft": h5py.SoftLink("/g")})
        file["loop"] = h5py.SoftLink("/loop")
    assert listing() == {"alias": ("float", X.shape), "g.x": ("float", X.shape), "loop": ("unsupported", ())}
    assert np.array_equal(loaded("alias"), X)


def test_datasets_are_not_kept_open():
    with h5py.File("x.h5", "w") as file:
        for index in range(50):
            file.create_dataset(f"x{index}", data=X, compression="gzip")
    with opened() as source:
        assert all(np.array_equal(tensor.values(), X) for tensor in source.tensors.values())
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET) == 0


def test_the_names_of_a_large_group_are_not_read_for_each_dataset(monkeypatch):
    with h5py.File("x.h5", "w") as file:
        file.update({f"{index:04000}": index for index in range(400)})
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(len(call[1][0])) or preadv(*call))
    assert len(listing()) == 400 and sum(sizes) < 3 * os.path.getsize("x.h5")


def doubling_groups(file, count):
    for level in range(count):
        file[f"{level}/a"] = file[f"{level}/b"] = file.require_group(str(level + 1))


@pytest.mark.parametrize(
    ("limit", "write"),
    [
        ("TENSORS", lambda file, count: file.update({f"x{i}": 1 for i in range(count)})),
        ("TENSORS", lambda file, count: doubling_groups(file, 2 if count == 20 else count)),
        ("NESTING", lambda file, count: file.update({"g/" * count + "x": X})),
    ],
)
def test_counts_within_and_past_a_limit(limit, write, monkeypatch):
    monkeypatch.setattr(limits, limit, 20)
    with h5py.File("x.h5", "w") as file:
        write(file, 20)
    listing()
    with h5py.File("x.h5", "w") as file:
        write(file, 21)
    with pytest.raises(FileError, match="limit of 20"):
        listing()


def test_all_datasets_together_may_expand_only_so_far():
    with h5py.File("x.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, (limits.EXPANSION_FLOOR_BYTES * 2 // 3,), "u1", chunks=True)
    with pytest.raises(FileError, match=f"limit of {limits.EXPANSION} times"):
        listing()


def test_a_missing_plugin_stops_only_its_dataset():
    with h5py.File("x.h5", "w") as file:
        packed = file.create_dataset("x", (4,), "f4", compression=32015, allow_unknown_filter=True)
        packed.id.write_direct_chunk((0,), b"zstd frame")
        file["plain"] = X
    assert np.array_equal(loaded("plain"), X)
    with pytest.raises(FileError, match=r"x\.h5: x is compressed with HDF5 filter 32015.*HDF5_PLUGIN_PATH"):
        loaded()


@pytest.mark.parametrize("options", [{}, *({"chunks": (1, 5, 6), **filters} for filters in FILTERS)], ids=str)
def test_a_cut_file_is_called_truncated(options):
    for share in (0.002, 0.02, 0.3, 0.9, 0.9999):
        save(**options)
        kept = int(os.path.getsize("x.h5") * share)
        with opened() as source, pytest.raises(FileError, match=r"x\.h5: truncated"):
            os.truncate("x.h5", min(kept, os.path.getsize("x.h5") - 200))
            source.tensors["x"].values()
        with pytest.raises(FileError, match=r"x\.h5: truncated"):
            listing()


@pytest.mark.parametrize("filters", [FILTERS[1], {"fletcher32": True}])
def test_a_damaged_chunk(filters):
    save(chunks=X.shape, **filters)
    with h5py.File("x.h5") as file:
        address = file["x"].id.get_chunk_info(0).byte_offset
    with open("x.h5", "r+b") as file:
        os.pwrite(file.fileno(), b"damage", address + 100)
    with pytest.raises(FileError, match=r"x\.h5: .*damaged"):
        loaded()


def test_the_open_file_is_read_without_its_path_its_position_or_a_lock():
    import fcntl

    save(compression="lzf")
    with open("x.h5", "rb") as spool, open("x.h5", "rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        os.remove("x.h5")
        with opened(spool.fileno()) as source:
            assert np.array_equal(source.tensors["x"].values(), X)
        assert os.lseek(spool.fileno(), 0, os.SEEK_CUR) == 0
