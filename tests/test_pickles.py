"""Torch files and plain pickles give exactly what was saved, and no file makes the reader do anything else."""

import argparse
import collections
import copyreg
import dataclasses
import io
import os
import pickle
import random
import struct
import subprocess
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusecli.base import limits
from fusecli.base.errors import FileError, InputError
from fusecli.files.inputs import Input, open_input
from fusecli.files.pickles import torch_reader
from fusecli.files.source import Source
from fusecli.files.tensors import RAGGED

ROOT = Path(__file__).parent.parent
X = torch.arange(120, dtype=torch.float32).reshape(4, 5, 6) / 7
Y = -X[0]
WAYS = ["zip2", "zip5", "legacy2", "legacy4", "plain2", "plain3", "plain4", "plain5"]
each_way = pytest.mark.parametrize("way", WAYS)
Pair = collections.namedtuple("Pair", "features lengths")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, way="zip2"):
    protocol = int(way[-1])
    if way.startswith("plain"):
        return pickle.dumps(content, protocol)
    stream = io.BytesIO()
    torch.save(content, stream, pickle_protocol=protocol, _use_new_zipfile_serialization=way.startswith("zip"))
    return stream.getvalue()


def opened(data, checkpoint=False):
    Path("x.pt").write_bytes(data)
    return open_input(Input("x.pt", "x"), checkpoint)


def read(data, checkpoint=False):
    """Each tensor's values, or for one that can't be read its kind."""
    with opened(data, checkpoint) as source:
        return {
            name: tensor.dtype.kind if tensor.dtype.kind in ("unsupported", "object") else tensor.values()
            for name, tensor in source.tensors.items()
        }


def assert_holds(data, wanted, checkpoint=False):
    found = read(data, checkpoint)
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name], np.asarray(values), err_msg=name, strict=True)


def refusal(data):
    with pytest.raises(FileError) as caught:
        read(data)
    assert caught.value.file == "x.pt" and caught.value.hint
    return str(caught.value)


def rezipped(data, change=lambda name, member: member, method=zipfile.ZIP_STORED, comment=b""):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w", method) as new:
        new.comment = comment
        for name in old.namelist():
            if (member := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, member)
    return stream.getvalue()


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class Subclass(torch.Tensor):
    pass


@each_way
def test_views_parameters_and_subclasses(way):
    tagged = torch.nn.Parameter(Y.clone())
    tagged.note = "frozen"
    tensors = {
        "whole": X,
        "offset": X[2],
        "strided": X.permute(2, 0, 1)[1::2, :, 1:4],
        "expanded": X[1, :, :1].expand(3, 5, 4),
        "empty": X[4:],
        "scalar": X[1, 2, 3],
        "parameter": torch.nn.Parameter(Y),
        "tagged": tagged,
        "subclass": Y.as_subclass(Subclass),
    }
    assert_holds(saved(tensors, way), {name: tensor.detach().numpy() for name, tensor in tensors.items()})


@pytest.mark.parametrize("way", ["zip2", "legacy2", "plain4"])
def test_each_torch_dtype(way):
    short = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    names = [*short, "float32", "float64", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
    tensors = {name: X.to(getattr(torch, name))[1:].transpose(0, 2) for name in names}
    assert_holds(saved(tensors, way), {name: x.float() if name in short else x for name, x in tensors.items()})


@settings(derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(
    axes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300)), max_size=5),
    offset=st.integers(0, 300),
    way=st.sampled_from(WAYS),
    alone=st.booleans(),
)
def test_random_views(axes, offset, way, alone):
    storage = torch.arange(offset + 1 + sum(length * stride for length, stride in axes), dtype=torch.float32)
    view = storage.as_strided([length for length, _ in axes], [stride for _, stride in axes], offset)
    content = {"view": view} if alone else {"storage": storage, "view": view}
    assert_holds(saved(content, way), content)


@pytest.mark.parametrize("key", [None, "features", "q", "é", "k" * 300])
@pytest.mark.parametrize("tensor", [X, Y.double()[1:], X.reshape(2, 2, 5, 2, 3), torch.arange(70_000.0), X.long()])
def test_a_file_of_one_tensor(key, tensor):
    assert_holds(saved({key: tensor} if key else tensor), {key or "x": tensor})


def test_the_usual_files_of_one_tensor_take_the_fast_path(monkeypatch):
    monkeypatch.delattr(torch_reader, "unpickle")
    assert_holds(saved({"features": X}), {"features": X})
    assert_holds(saved(Y), {"x": Y})


@pytest.mark.parametrize("way", ["zip2", "legacy2", "plain4"])
def test_tensors_and_arrays_stay_in_the_file(way):
    content = {"tensor": X} | ({"array": X.numpy()} if way == "plain4" else {})
    with opened(saved(content, way)) as source:
        assert all(tensor.store is source.files[0] for tensor in source.tensors.values())


@pytest.mark.parametrize("content", [{"a": X}, {"a": X, "b": Y}], ids=["one", "two"])
def test_files_from_other_machines_and_tools(content, monkeypatch):
    def swap(name, member):
        swapped = np.frombuffer(member, "f4").byteswap().tobytes() if name.startswith("data/") else member
        return b"big" if name == "byteorder" else swapped

    data = saved(content)
    assert_holds(rezipped(data, swap), content)
    assert_holds(rezipped(data, lambda name, member: None if name == "byteorder" else member), content)
    assert_holds(rezipped(data, method=zipfile.ZIP_DEFLATED, comment=b"note" * 2000), content)
    assert "deflate" in refusal(rezipped(data, method=zipfile.ZIP_BZIP2))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    assert_holds(rezipped(data), content)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    assert_holds(saved(content), content)


def test_a_file_of_5_gigabytes():
    with torch.serialization.skip_data():  # which leaves holes
        torch.save({"large": torch.empty(5 << 30, dtype=torch.uint8), "after": torch.empty(3)}, "x.pt")
    reader = torch._C.PyTorchFileReader("x.pt")
    with open("x.pt", "r+b") as file:
        os.pwrite(file.fileno(), b"\7", reader.get_record_offset("data/0") + (5 << 30) - 1)
        os.pwrite(file.fileno(), struct.pack("<3f", 1, 2, 3), reader.get_record_offset("data/1"))
    with open_input(Input("x.pt", "x")) as source:
        assert source.tensors["large"].read((slice((5 << 30) - 2, 5 << 30),)).tolist() == [0, 7]
        assert source.tensors["after"].values().tolist() == [1, 2, 3]
    os.remove("x.pt")


@pytest.mark.parametrize("way", ["zip2", "legacy2", "plain5"])
def test_what_cannot_be_read_is_listed_as_unsupported(way):
    import scipy.sparse

    with warnings.catch_warnings(action="ignore"):
        shaped = {
            "coo": Y.to_sparse(),
            "csr": Y.to_sparse_csr(),
            "meta": Y.to("meta"),
            "complex64": Y.to(torch.complex64).conj(),
            "complex128": Y.to(torch.complex128),
            "fnuz": Y.to(torch.float8_e4m3fnuz),
            "negated": Y.to(torch.complex64).conj().imag.clone()._neg_view(),
            "quantized": torch.quantize_per_tensor(Y, 0.1, 0, torch.qint8),
            "masked": np.ma.array(Y.numpy(), mask=Y.numpy() < -1),
            "numpy_complex": Y.numpy().astype("c16"),
            "structured": np.zeros((5, 6), "f4,i4"),
            "void": np.zeros((5, 6), "V2"),
        }
        others = {
            "nested": torch.nested.nested_tensor([Y, Y[:2]]),
            "scipy": scipy.sparse.csr_matrix(Y.numpy()),
        }
        data = saved({"a": X} | shaped | others, way)
    assert_holds(data, {"a": X} | dict.fromkeys(shaped | others, "unsupported"))
    with opened(data) as source:
        assert {source.tensors[name].shape for name in shaped} == {(5, 6)}


@each_way
def test_numpy_arrays(way):
    x = X.numpy().astype("f8")
    arrays = {
        "small": x[0, 0],
        "large": np.random.default_rng(0).random((300, 500)),
        "fortran": np.asfortranarray(x),
        "permuted": x.transpose(1, 2, 0),
        "sliced": x[:, ::2],
        "empty": x[:0],
        "zero_d": np.array(2.5),
        "scalar": np.float32(1.5),
        "mask": x > 3,
        "ids": np.arange(5, dtype="u2"),
        "read_only": np.frombuffer(x.tobytes()),
    }
    assert_holds(saved(arrays | {"big": x.astype(">f4")}, way), arrays | {"big": X})


def test_numpy_1_names_and_ml_dtypes():
    data = saved([X.numpy(), np.float32(2)], "plain2").replace(b"numpy._core", b"numpy.core")
    assert_holds(data, {"0": X})
    short = X.numpy().astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert_holds(saved(short, "plain5"), {"x": X.bfloat16().float()})


def test_a_pickle_of_python_2():
    def text(data):
        return (b"U" + bytes([len(data)]) if len(data) < 256 else b"T" + struct.pack("<I", len(data))) + data

    def array(values):
        dtype = b"cnumpy\ndtype\n%bK\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb" % text(b"f4")
        state = b"(K\1\x8a\1%b\x85%b\x89%btb" % (bytes([len(values)]), dtype, text(values.numpy().tobytes()))
        return b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R" + state

    entries = {b"long": array(X.ravel()), b"short": array(Y[0]), b"id": text("é".encode()), b"n": b"I5000000000\n"}
    pairs = b"".join(b"](%b%be" % (text(key), value) for key, value in entries.items())
    data = b"\x80\2ccollections\nOrderedDict\n](%be\x85R." % pairs
    assert_holds(data, {"long": X.ravel(), "short": Y[0], "id": "é".encode(), "n": 5_000_000_000})


def objects(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


@each_way
def test_object_arrays_are_lists(way):
    content = {
        "ids": objects("a", "bc"),
        "rows": objects(Y.numpy(), Y.numpy()[:2]),
        "table": np.asfortranarray(np.array([[1, 2, 3], [4, 5, 6]], object)),
        "boxed": np.array({"a": Y.numpy()}),
    }
    wanted = {"ids": [b"a", b"bc"], "rows.0": Y, "rows.1": Y[:2], "table": [[1, 2, 3], [4, 5, 6]], "boxed.a": Y}
    assert_holds(saved(content, way), wanted)


@each_way
def test_lists_text_and_lone_values(way):
    same = {"ints": [2, 6, 3], "bools": [(True, False)], "mixed": [[1, 2.5]], "hashes": [1 << 63], "n": 17, "ok": True}
    texts = ["é", "", "long" * 100]
    content = {
        "numpy": list(np.arange(3, dtype="i4")),
        "torch": list(Y[0]),
        "size": X.shape,
        "label": "p0",
        "list": texts,
        "unicode": np.array(texts),
        "swapped": np.array(texts, ">U400"),
        "bytes": np.array([text.encode() for text in texts]),
        "scalars": list(np.array(texts)),
        "tokens": [["a"], ["b", "c"]],
        "huge": [1 << 70],
        "floats": [[1.5], [2.5, 3.5]],
        "nothing": [None, [], b"raw"],
    }
    wanted = {"numpy": np.arange(3, dtype="i4"), "torch": Y[0], "size": [4, 5, 6], "label": b"p0"}
    wanted |= dict.fromkeys(["list", "unicode", "swapped", "bytes", "scalars"], np.char.encode(texts))
    wanted |= {"tokens": "object", "huge": "object", "floats.0": [1.5], "floats.1": [2.5, 3.5]}
    assert_holds(saved(same | content, way), same | wanted)


def test_ragged_lists_of_integers():
    with opened(saved({"ids": [[1, 2, 3], [], [4, np.int64(5)]]})) as source:
        ragged = source.tensors["ids"]
        addresses, steps = ragged.locate(np.array([2, 1, 0]))
        ragged.gather(addresses, values := np.empty(5, "i8"), steps * 8)
        assert (ragged.shape, steps.tolist(), values.tolist()) == ((3, RAGGED), [2, 0, 3], [4, 5, 1, 2, 3])
        with pytest.raises(InputError, match="from 0 to 3"):
            ragged.dense()


class Attributes(dict):
    pass


class Stages(list):
    pass


class BatchEncoding(collections.UserDict):
    def __getstate__(self):
        return {"data": self.data, "encodings": [argparse.Namespace()]}


@dataclasses.dataclass
class Sample:
    data: object

    @dataclasses.dataclass(slots=True)
    class Slotted:
        a: object


@dataclasses.dataclass
class ModelOutput(collections.OrderedDict):
    """Pickled as that of Hugging Face's transformers is."""

    last: object
    absent: object
    layers: object

    def __post_init__(self):
        self.update(last=self.last, layers=self.layers)

    def __reduce__(self):
        make, _, *rest = super().__reduce__()
        return make, (self.last, self.absent, self.layers), *rest


@each_way
@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (X, {"x": X}),
        ({"out": {"layers": (X, Y)}, 33: Y, np.str_("s"): Y}, {"out.layers.0": X, "out.layers.1": Y, "33": Y, "s": Y}),
        ({(0, 1): X, frozenset([2]): Y}, {"0": X, "1": Y}),
        ([Attributes(a=X), collections.defaultdict(list, a=Y)], {"0.a": X, "1.a": Y}),
        ([collections.UserDict(a=X), BatchEncoding(a=Y)], {"0.a": X, "1.a": Y}),
        ([Stages([X]), collections.deque([Y]), collections.UserList([Y])], {"0.0": X, "1.0": Y, "2.0": Y}),
        (Pair(X, [2, 5]), {"0": X, "1": [2, 5]}),
        ([Sample(X), Sample.Slotted(Y)], {"0.data": X, "1.a": Y}),
        (ModelOutput(X, None, (Y, X)), {"last": X, "layers.0": Y, "layers.1": X}),
        (torch.nn.PReLU().state_dict(), {"weight": torch.tensor([0.25])}),
        ({"a": X, "folder": Path("runs/1"), "dtype": torch.float16}, {"a": X, "folder": "object"}),
    ],
)
def test_names(content, wanted, way):
    assert_holds(saved(content, way), wanted)


def test_items_of_lists_are_marked():
    with opened(saved({"a": X, "pair": Pair(X, Y), "steps": [(X,), {"b": Y}], 0: X})) as source:
        assert source.unnamed == {"pair.0", "pair.1", "steps.0.0"}
        assert source.in_nested_lists == {"steps.0.0"}


def test_two_tensors_with_one_name():
    assert "two tensors are named a.b" in refusal(saved({"a.b": X, "a": {"b": Y}}))


@pytest.mark.parametrize("way", ["zip2", "legacy2", "zip5"])
def test_only_torch_tensors_count_in_a_checkpoint(way):
    import pandas

    extras = [3, "text", [1, 2], X.numpy(), Sample(X), torch.nn.Linear(2, 2), np.random.default_rng(0), {1, 2}]
    content = {"state": Attributes(a=X, b=Stages([Y])), "extras": extras, "log": pandas.DataFrame({"a": [1]})}
    assert_holds(saved(content, way), {"state.a": X, "state.b.0": Y}, checkpoint=True)


def test_other_tools_files_are_called_what_they_are():
    import joblib
    import pandas

    assert "Parquet" in refusal(saved(pandas.DataFrame({"a": [1.0]}), "plain5"))
    assert "several pickle.dump calls" in refusal(saved(X.numpy(), "plain4") * 2)
    for array in (X.numpy(), objects("a")):
        joblib.dump({"a": array}, "dump")
        assert "joblib.load" in refusal(Path("dump").read_bytes())
    torch.save(X, "program.pt")
    with zipfile.ZipFile("program.pt", "a") as archive:  # what marks TorchScript, which torch can no longer save
        archive.writestr("program/constants.pkl", pickle.dumps(()))
    with Source("program.pt", "program") as source, pytest.raises(FileError, match="TorchScript"):
        torch_reader.read_torch(source, source.open("program.pt"))


@each_way
def test_nothing_is_called_and_no_memory_is_left_unfilled(way):
    rebuild, arguments, _ = np.empty(0).__reduce__()
    content = {
        "call": Reduces(os.mkdir, ("marker",)),
        "h": Reduces(np.ndarray, ((2, 50, 64), "f4")),
        "stateless": Reduces(rebuild, (np.ndarray, (2, 50, 64), "f4")),
    }
    assert_holds(saved(content, way), {"call": "object", "h": "unsupported", "stateless": "unsupported"})
    assert not os.path.exists("marker")
    for dtype, size in (("f4", 8), ("f4", 20_000), ("O", 8 * 6400)):
        data = saved(Reduces(rebuild, arguments, (1, (2, 50, 64), np.dtype(dtype), False, bytes(size))), way)
        assert read(data) == {"x": "object"} if dtype == "O" else "damaged" in refusal(data)


@pytest.mark.parametrize("way", ["zip2", "legacy2", "plain4"])
@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (1, (120,), (1,)),
        (0, (11, 11), (11, 1)),
        (-1, (2,), (1,)),
        (5, (2,), (-1,)),
        (0, (2, 2), (1,)),
        (0, (2.0,), (1,)),
    ],
)
def test_a_tensor_stays_within_its_storage(offset, shape, strides, way):
    rebuild, (storage, *_, hooks) = X.__reduce_ex__(2)
    assert "damaged" in refusal(saved(Reduces(rebuild, (storage, offset, shape, strides, False, hooks)), way))


@pytest.mark.parametrize("content", [X, [X]], ids=["fast", "general"])
def test_a_storage_stays_within_its_member(content):
    data = saved(content)
    assert "damaged" in refusal(rezipped(data, lambda name, member: member[:-4] if name == "data/0" else member))
    assert "lacks" in refusal(rezipped(data, lambda name, member: None if name == "data/0" else member))
    cut_pickle = refusal(rezipped(data, lambda name, member: member[:-9] if name == "data.pkl" else member))
    assert "damaged" in cut_pickle and "truncated" not in cut_pickle
    deflated = rezipped(data, method=zipfile.ZIP_DEFLATED)
    checksum = struct.pack("<I", zipfile.crc32(X.numpy().tobytes()))
    assert "checksum" in refusal(deflated.replace(checksum, bytes(4)))


@pytest.mark.parametrize("way", ["zip2", "legacy2", "legacy4", "plain2", "plain5"])
def test_a_file_cut_at_any_byte_is_called_truncated(way):
    data = saved({"a": Y[0].clone(), "b": np.ones(33), "c": [0.5, 300, 70_000, 1 << 40]}, way)
    assert not [size for size in range(1, len(data)) if "truncated" not in refusal(data[:size])]


@pytest.mark.parametrize("way", ["zip2", "legacy2", "plain5"])
def test_a_changed_byte_gives_tensors_or_a_file_error(way):
    data, rng = (
        saved({"a": Y[:2].clone(), "b": np.ones(2), "c": [np.int8(1)], "d": np.array(["e"])}, way),
        random.Random(0),
    )
    for at in range(0, len(data), 2):
        try:
            read(data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :])
        except FileError as error:
            assert error.hint


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        pytest.param(b"Nr\xff\xff\xff\x7f", "can't be loaded safely", id="memo-index"),
        pytest.param(b"Np2000000000\n", "can't be loaded safely", id="memo-index-as-text"),
        pytest.param(b"\x96" + struct.pack("<Q", 1 << 40), "truncated", id="length"),
        pytest.param(b"\x97" + b"N0" * 4, "can't be loaded safely", id="out-of-band"),
        pytest.param(b"K\1" + b"\x85" * 20_000, "nested deeper", id="depth"),
        pytest.param(b"]q\0h\0a" + b"N0" * 4, "nested deeper", id="only-itself"),
        pytest.param(b"N" + b"q\0h\0\x86" * 25, "more Python values", id="sharing"),
        pytest.param(b"ca\nb\n(" + b"N" * 1000 + b"tR", "arguments", id="arguments"),
        pytest.param(b"B\0\1\0\0" + bytes(256) + b"N}X\4\0\0\0sizeK\1s\x86b", "damaged", id="build-on-bytes"),
    ],
)
def test_pickles_own_traps(opcodes, message, monkeypatch):
    monkeypatch.setattr(limits, "PICKLED_VALUES", 10_000)
    assert message in refusal(b"\x80\4" + opcodes + b".")


@pytest.mark.parametrize("key", [b"N" + b"\x85" * 200_000, b"N" + b"q\0h\0\x86" * 100], ids=["deep", "shared"])
def test_keys_are_never_hashed(key):
    assert_holds(b"\x80\4}%bK\7s\x8f(%b\x900(%b\x910." % (key, key, key), {"0": 7})


def test_extension_codes_are_refused_even_if_the_process_knows_them():
    copyreg.add_extension(os.mkdir.__module__, "mkdir", 240)
    try:
        assert pickle.loads(b"\x80\2\x82\xf0.") is os.mkdir
        assert "can't be loaded safely" in refusal(saved(Reduces(os.mkdir, ("marker",)), "plain2"))
    finally:
        copyreg.remove_extension(os.mkdir.__module__, "mkdir", 240)
    assert not os.path.exists("marker")


def test_a_file_cannot_change_how_the_next_is_read():
    read(b"\x80\2ctorch\nFloatStorage\nN}X\4\0\0\0nameX\x10\0\0\0torch.IntStorages\x86b.")
    assert_holds(saved([X]), {"0": X})


def test_a_list_that_holds_itself_ends():
    content = [X]
    content.append(content)
    assert_holds(saved(content), {"0": X})


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        ("TENSORS", lambda size: [X] * size),
        ("NESTING", lambda size: reduce(lambda inner, _: {"in": inner}, range(size), X)),
        ("PICKLED_VALUES", lambda size: list(range(size - 1))),
    ],
)
def test_counts_within_and_past_a_limit(limit, make, monkeypatch):
    monkeypatch.setattr(limits, limit, 20)
    read(saved(make(20)))
    assert "limit of 20" in refusal(saved(make(21)))


def test_lone_values_never_put_a_file_over_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 20)
    content = {"a": X, "ids": ["p"], "n": 3, "samples": [{"label": "p", "length": i} for i in range(50)]}
    assert_holds(saved(content), {"a": X, "ids": [b"p"], "n": 3})


def test_expansion_counts_all_tensors_together(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR_BYTES", 0)
    rows = torch.ones(500, 500)
    assert len(read(saved(list(rows)))) == 500
    compressed = rezipped(saved(rows), method=zipfile.ZIP_DEFLATED)
    padded_text = saved([""] * 5000 + ["long" * 5000])
    for data in (saved([rows] * 300), saved(torch.ones(1).expand(1000, 1000)), compressed, padded_text):
        assert f"limit of {limits.EXPANSION} times" in refusal(data)


def test_threads_open_files_at_once():
    for i, way in enumerate(WAYS):
        Path(f"{i}.pt").write_bytes(saved({"a": X + i, "b": Sample((Y + i).numpy())}, way))

    def is_right(i):
        with open_input(Input(f"{i}.pt", "x")) as source:
            a, b = source.tensors["a"].values(), source.tensors["b.data"].values()
        return np.array_equal(a, X.numpy() + i) and np.array_equal(b, Y.numpy() + i)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, list(range(len(WAYS))) * 40))


def test_torch_is_not_imported():
    for way in WAYS:
        Path(way).write_bytes(saved({"a": X, "b": Y.numpy()}, way))
    script = (
        "import sys; from fusecli.files.inputs import Input, open_input\n"
        "for path in sys.argv[1:]: open_input(Input(path, 'x')).tensors['a'].values()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *WAYS], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
