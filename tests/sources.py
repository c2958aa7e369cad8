"""The same rows, saved in each of the ways that tools save them."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from reference import leading_mask, save

GARBAGE = 1e3  # in the padding, where any use of it shows
FORMATS = ("safetensors", "npz", "h5", "pt", "pkl", "parquet", "arrow")
ONE_MASK = ("--mask", "*=attention_mask")


class Sample:
    """Two layers of (rows, steps, width), padded on the right."""

    def __init__(self, counts, width=4, seed=0):
        self.counts, self.offsets = np.array(counts), np.cumsum([0, *counts])
        self.mask = leading_mask(counts, max(counts))
        values = 1 + np.random.default_rng(seed).standard_normal((2, *self.mask.shape, width), "f4")
        self.layers = np.where(self.mask[..., None], values, np.float32(GARBAGE))
        self.a, self.b = self.layers

    def rows(self, padded):
        return [row[:count] for row, count in zip(padded, self.counts, strict=True)]

    def filled(self, value):
        return dict(zip("ab", np.where(self.mask[..., None], self.layers, np.float32(value)), strict=True))

    def shifted(self, padded):
        """With the padding on the left."""
        return np.stack([np.roll(row, -count, 0) for row, count in zip(padded, self.counts, strict=True)])

    @property
    def packed(self):
        return {"a": self.a[self.mask], "b": self.b[self.mask]}


def put(path, content):
    """In the format of its extension. `content` is a dict of arrays, or whatever else that format holds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **content)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(content))
    elif path.suffix == ".pt":
        torch.save({name: torch.from_numpy(values) for name, values in content.items()}, path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, values in content.items():
                file.create_dataset(name, data=values, compression="gzip" if name == "b" else None)
    elif path.suffix == ".parquet":
        pq.write_table(_table(content), path, row_group_size=2)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(str(path), _table(content).schema) as stream:
            stream.write_table(_table(content), max_chunksize=3)
    else:
        save(path, content)
    return str(path)


def _table(columns):
    arrays = {}
    for name, rows in columns.items():
        if isinstance(rows, pa.Array):
            arrays[name] = rows
            continue
        kind = pa.from_numpy_dtype(rows[0].dtype)
        for _ in rows[0].shape:
            kind = pa.list_(kind)
        arrays[name] = pa.array([row.tolist() for row in rows], kind)
    return pa.table(arrays)


class Source(NamedTuple):
    write: Callable  # takes a sample, and gives the arguments that read it
    names: tuple[str, ...] = ("a", "b")  # of its features, which are the sample's first layers
    steps: str = "right"  # where a result that keeps steps has its padding, or "packed"
    for_each: tuple[str, ...] = ()  # flags that say that one mask is for both features, which a fusion doesn't assume


def _one_file(name, content, flags="", **settings):
    return Source(lambda x: [put(name, content(x)), *flags.split()], **settings)


def _stacked(axes, name="in.safetensors", layers=None):
    """With `layers`, the file has a third one between the two, which isn't to be read."""

    def content(x):
        stack = np.insert(x.layers, 1, np.nan, 0) if layers else x.layers
        mask = x.mask if axes.index("B") < axes.index("T") else x.mask.T
        return {"h": np.einsum(f"LBTD->{axes}", stack), "attention_mask": mask}

    flags = f"--layout {axes} --layers {layers}" if layers else f"--layout {axes.lower()}"
    return _one_file(name, content, flags, names=("h.0", "h.2" if layers else "h.1"))


def _file_each(suffix, content, flags, **settings):
    def write(x):
        for i, (a, b) in enumerate(zip(x.rows(x.a), x.rows(x.b), strict=True)):
            put(f"in/s{5 * i}{suffix}", content(a, b))
        return ["in", "--merge", *flags.split()]

    return Source(write, **settings)


def _in_batches(x):
    """Each file is as long as its own longest row."""
    for i in range(0, len(x.counts), 2):
        own = np.s_[i : i + 2, : x.counts[i : i + 2].max()]
        put(f"in/{i}.safetensors", {"a": x.a[own], "b": x.b[own], "attention_mask": x.mask[own]})
    return ["in", "--merge"]


def _packed_with_text(flag):
    def write(x):
        np.savetxt("rows.txt", x.counts if flag == "--lengths" else x.offsets, "%d", newline="\r\n")
        return [put("a.npy", x.packed["a"]), flag, "rows.txt"]

    return Source(write, ("a",), "packed")


def _padded(x):
    return {"a": x.a, "b": x.b, "attention_mask": x.mask.astype("i8")}


def _each(function, tensors):
    return {name: function(values) for name, values in tensors.items()}


def _lists(x):
    return {"a": x.rows(x.a), "b": x.rows(x.b)}


def _tensor_each(x, arrange=np.asarray):
    return {f"s{5 * i}": arrange(row) for i, row in enumerate(x.rows(x.a))}


def _transposed(axes):
    def content(x):
        mask = x.mask if axes.index("B") < axes.index("T") else x.mask.T
        return dict(zip("ab", np.einsum(f"LBTD->L{axes}", x.layers), strict=True)) | {"attention_mask": mask}

    return _one_file("in.npz", content, f"--layout {axes}", for_each=ONE_MASK)


_LAYERS = ("h.0", "h.1")
SOURCES = {
    **{f"padded-{end}": _one_file(f"in.{end}", _padded, for_each=ONE_MASK) for end in FORMATS},
    "left": _one_file("in.npz", lambda x: _each(x.shifted, _padded(x)), steps="left", for_each=ONE_MASK),
    "fortran": _one_file("in.npz", lambda x: _each(np.asfortranarray, _padded(x)), for_each=ONE_MASK),
    "lengths": _one_file(
        "in.pkl", lambda x: {"a": x.a, "b": x.b, "lengths": x.counts.tolist()}, for_each=("--lengths", "*=lengths")
    ),
    "zeros": _one_file("in.h5", lambda x: x.filled(0), "--pad-value 0"),
    "nan": _one_file("in.safetensors", lambda x: x.filled(np.nan), "--pad-value nan"),
    **{axes: _transposed(axes) for axes in ("TBD", "BDT", "DTB")},
    **{axes: _stacked(axes) for axes in ("LBTD", "BLTD", "BTLD", "TBDL")},
    "LBTD-layers": _stacked("LBTD", "in.pt", "0,-1"),
    "BTLD-layers": _stacked("BTLD", "in.h5", "::2"),
    "batches": Source(_in_batches, for_each=ONE_MASK),
    "files-npz": _file_each(".npz", lambda a, b: {"a": a, "b": b}, "--layout TD"),
    "files-pt": _file_each(".pt", lambda a, b: {"a": a[None], "b": b[None]}, ""),
    "files-DT": _file_each(".h5", lambda a, b: {"a": a.T, "b": b.T}, "--layout DT"),
    "files-TLD": _file_each(".safetensors", lambda *both: {"h": np.stack(both, 1)}, "--layout TLD", names=_LAYERS),
    "files-LTD": _file_each(".pkl", lambda *both: {"h": np.stack(both)}, "--layout LTD", names=_LAYERS),
    "files-npy": _file_each(".npy", lambda a, b: a, "--layout TD", names=("a",)),
    "tensors-h5": _one_file("a.h5", _tensor_each, "--row-per-tensor", names=("a",)),
    "tensors-1TD": _one_file(
        "a.pt", lambda x: _tensor_each(x, lambda row: row[None]), "--row-per-tensor", names=("a",)
    ),
    "tensors-DT": _one_file(
        "a.npz", lambda x: _tensor_each(x, np.transpose), "--row-per-tensor --layout DT", names=("a",)
    ),
    "tensors-list": _one_file("a.pkl", lambda x: x.rows(x.a), "--row-per-tensor", names=("a",)),
    "packed-lengths": _one_file("in.npz", lambda x: x.packed | {"lengths": x.counts}, steps="packed"),
    "packed-offsets": _one_file("in.h5", lambda x: x.packed | {"offsets": x.offsets}, steps="packed"),
    "packed-cu_seqlens": _one_file(
        "in.pt", lambda x: x.packed | {"cu_seqlens": x.offsets.astype("i4")}, steps="packed"
    ),
    "packed-own": _one_file(
        "in.pkl", lambda x: x.packed | {"a_offsets": x.offsets, "b_lengths": x.counts}, steps="packed"
    ),
    "packed-named": _one_file(
        "in.safetensors", lambda x: x.packed | {"ptr": x.offsets}, "--offsets ptr", steps="packed"
    ),
    "packed-layers": _one_file(
        "in.safetensors",
        lambda x: {"h": np.stack(list(x.packed.values()), 1), "offsets": x.offsets},
        "--layout TLD",
        names=_LAYERS,
        steps="packed",
    ),
    "packed-lengths-text": _packed_with_text("--lengths"),
    "packed-offsets-text": _packed_with_text("--offsets"),
    "lists-parquet": _one_file("in.parquet", _lists),
    "lists-arrow": _one_file("in.arrow", _lists),
}


def sources(*names):
    """As parameters; by default, all."""
    return [pytest.param(SOURCES[name], id=name) for name in names or SOURCES]
