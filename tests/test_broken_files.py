"""A file that won't open is called what it is, and input past a limit is refused."""

import errno
import gzip
import io
import json
import os
import pickle
import re
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import call
from hypothesis import example, given
from hypothesis import strategies as st
from reference import assert_close, load, random_tensors, random_weights, save

from fusecli.base import limits

X = random_tensors(x=(3, 4, 5))["x"]


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


VALID = {
    "x.safetensors": safetensors.numpy.save({"x": X}),
    "x.npy": saved(lambda to: np.save(to, X)),
    "x.npz": saved(lambda to: np.savez(to, x=X)),
    "compressed.npz": saved(lambda to: np.savez_compressed(to, x=X)),
    "x.pt": saved(lambda to: torch.save({"x": torch.tensor(X)}, to)),
    "legacy.pt": saved(lambda to: torch.save({"x": torch.tensor(X)}, to, _use_new_zipfile_serialization=False)),
    "x.pkl": pickle.dumps({"x": X}),
    "x.safetensors.index.json": json.dumps({"metadata": {"total_size": 240}, "weight_map": {"x": "shard"}}).encode(),
}


def refusal(name, content=None, *flags):
    """The message for an input, which names it, gives a remedy, and leaves nothing behind."""
    if content is not None:
        Path(name).write_bytes(content)
    before = sorted(os.listdir())
    ran = call("aggregate", name, *flags, status=1)
    assert ran.err.startswith(f"error: {name}: ") and "hint: " in ran.err and not ran.out
    assert sorted(os.listdir()) == before
    return ran.err


@pytest.mark.parametrize("name", ["x.safetensors", "x.safetensors.index.json", "x.npz", "x.pt", "x"])
@pytest.mark.parametrize(
    ("content", "called"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 240\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "HTML page"),
        (b"\xef\xbb\xbf\r\n<HTML><body>404</body></HTML>", "HTML page"),
        (gzip.compress(VALID["x.npy"]), "gzip"),
        (b"Entry not found", "Entry not"),
    ],
    ids=["empty", "lfs", "html", "html-bom", "gzip", "text"],
)
def test_a_failed_download_is_called_what_it_is(name, content, called):
    assert called in refusal(name, content)


@pytest.mark.parametrize("original", ["x.safetensors", "x.npy", "x.npz", "x.pt", "legacy.pt"])
def test_a_renamed_file_is_told_its_extension(original):
    suffix = Path(original).suffix
    for other in {".safetensors", ".npy", ".npz", ".pt"} - {suffix}:
        assert f"Rename it to end in {suffix}" in refusal(f"x{other}", VALID[original])


@pytest.mark.parametrize("command", ["inspect bad.pt", "import-weights bad.pt -o w", "fuse in --weights bad.pt"])
def test_every_command_diagnoses_its_files(command):
    save("in", {"x": X})
    Path("bad.pt").write_text("<html></html>")
    assert "bad.pt: this is an HTML page" in call(*command.split(), status=1).err


def test_a_missing_file_and_a_broken_link():
    os.symlink("gone", "link.safetensors")
    assert "no such file" in refusal("x.safetensors") and "no such file" in refusal("link.safetensors")


def test_an_unreadable_file(monkeypatch):
    def deny(path, *_):  # root may read a file of any mode
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    Path(save("x.safetensors", {"x": X})).chmod(0)
    with monkeypatch.context() as patch:
        if os.access("x.safetensors", os.R_OK):
            patch.setattr(os, "open", deny)
        assert "unreadable: permission denied" in refusal("x.safetensors")


@pytest.mark.parametrize("name", VALID)
@given(kept=st.floats(0, 1))
@example(kept=1)
def test_a_file_cut_at_any_byte_is_called_truncated(name, kept):
    length = min(round(kept * len(VALID[name])), len(VALID[name]) - 1)
    assert re.search("truncated" if length else "empty", refusal(name, VALID[name][:length]))


@pytest.mark.parametrize("name", VALID)
def test_a_file_cut_inside_its_signature_is_called_truncated(name):
    messages = {length: refusal(name, VALID[name][:length]) for length in range(1, 60, 3)}
    assert not {length: message for length, message in messages.items() if "truncated" not in message}


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.safetensors", VALID["x.safetensors"] + b"\n"),
        ("x.safetensors", VALID["x.safetensors"].replace(b"[3,4,5]", b"[3,4,4]")),
        ("x.npy", VALID["x.npy"].replace(b"descr", b"dxscr")),
        ("x.npz", flipped(VALID["x.npz"], VALID["x.npz"].index(X.tobytes()))),
    ],
    ids=["appended", "shape", "npy-header", "npz-checksum"],
)
def test_a_damaged_file(name, content):
    assert "damaged" in refusal(name, content)


def zipped_with_notes(stream):
    np.savez(stream, x=X)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("notes.txt", "made on Monday")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        pytest.param("x.pt", lambda to: torch.save(torch.tensor(X), to, pickle_protocol=5), id="pickle-protocol"),
        pytest.param("x.npz", zipped_with_notes, id="other-member"),
    ],
)
def test_an_unusual_but_whole_file_is_read(name, write):
    Path(name).write_bytes(saved(write))
    call("aggregate", name, "-o", "out")
    assert_close(load("out")["aggregated"], X[:, -1])


def test_an_archive_without_arrays_is_not_called_truncated():
    np.savez("x.npz")
    assert "empty zip archive" in refusal("x.npz")


def test_a_header_over_the_limit():
    with open("x.safetensors", "wb") as file:
        file.write((limits.HEADER_BYTES + 8).to_bytes(8, "little") + b"{")
        file.truncate(limits.HEADER_BYTES + 16)
    assert f"limit of {limits.HEADER_BYTES >> 20} MiB" in refusal("x.safetensors")


def nested(depth):
    return reduce(lambda inner, _: {"in": inner}, range(depth), torch.tensor(X))


def tensors(count):
    return {f"x{i}": torch.ones(1, 1, 1) for i in range(count)}


@pytest.mark.parametrize(
    ("limit", "name", "write"),
    [
        ("TENSORS", "x.safetensors", lambda path, size: save(path, tensors(size))),
        ("TENSORS", "x.npz", lambda path, size: np.savez(path, **tensors(size))),
        ("TENSORS", "x.pt", lambda path, size: torch.save([torch.tensor(X)] * size, path)),
        ("NESTING", "x.pt", lambda path, size: torch.save(nested(size), path)),
        ("WIDTH", "x.npy", lambda path, size: np.save(path, np.ones((1, 1, size)))),
    ],
)
def test_counts_within_and_past_a_limit(limit, name, write, monkeypatch):
    monkeypatch.setattr(limits, limit, 20)
    write(name, 20)
    call("aggregate", name)
    write(name, 21)
    assert "limit of 20" in refusal(name)


def test_more_python_values_than_the_limit(monkeypatch):
    torch.save({"x": torch.tensor(X), "history": list(range(100))}, "x.pt")
    call("aggregate", "x.pt")
    monkeypatch.setattr(limits, "PICKLED_VALUES", 20)
    assert "limit of 20" in refusal("x.pt")


def test_compressed_data_may_expand_only_so_far(monkeypatch):
    np.savez_compressed("x.npz", x=np.zeros((10, 100, 1000), "f4"))
    call("aggregate", "x.npz")
    monkeypatch.setattr(limits, "EXPANSION_FLOOR_BYTES", 1 << 20)
    assert f"limit of {limits.EXPANSION} times" in refusal("x.npz")


def test_a_tensor_that_repeats_one_value_may_expand_only_so_far():
    torch.save(torch.ones(1).expand(10_000, 10_000, 100), "x.pt")
    assert f"limit of {limits.EXPANSION} times" in refusal("x.pt")


def test_a_list_that_holds_itself_ends():
    content = [torch.tensor(X)]
    content.append(content)
    torch.save(content, "x.pt")
    assert [feature["name"] for feature in call("aggregate", "x.pt", "--json").lines[0]["features"]] == ["0"]


def test_a_hidden_width_over_the_limit(monkeypatch):
    save("in", {"x": X})
    assert str(limits.HIDDEN_WIDTH) in call("fuse", "in", "--hidden-dim", 2 * limits.HIDDEN_WIDTH, status=2).err
    monkeypatch.setattr(limits, "HIDDEN_WIDTH", 4)
    assert "limit of 4" in call("fuse", "in", "--weights", save("w", random_weights([5], 8)), status=1).err


def test_more_classes_than_the_limit():
    save("in", {"x": np.tile(X, (10, 1, 1)), "y": np.arange(30) * limits.CLASSES})
    assert f"{limits.CLASSES:,}" in call("fit", "in", "--target", "y", "--hidden-dim", 8, "-o", "w", status=1).err
