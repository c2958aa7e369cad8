"""Writing inputs that hold text, and reading results of any format, without fusecli."""

import csv
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from conftest import call
from reference import load, recorded, save


def put(path, **tensors):
    """In the format that the name promises. Lists of strings are stored as that format usually holds them."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _WRITERS[path.suffix](path, tensors)
    return str(path)


def _csv(path, columns):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerows([columns, *zip(*columns.values(), strict=True)])


def _hdf5(path, tensors):
    import h5py

    with h5py.File(path, "w") as file:
        file.update(tensors)


def _torch(path, tensors):
    torch.save({name: x if isinstance(x, list) else torch.from_numpy(x) for name, x in tensors.items()}, path)


def _arrow_column(values):
    if isinstance(values, list) or values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(_arrow_column(values.reshape(-1, *values.shape[2:])), values.shape[1])


def _arrow(path, tensors):
    table = pa.table({name: _arrow_column(values) for name, values in tensors.items()})
    with (pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_file)(path, table.schema) as writer:
        writer.write_table(table)


_WRITERS = {
    ".safetensors": save,
    ".npy": lambda path, tensors: np.save(path, *tensors.values()),
    ".npz": lambda path, tensors: np.savez(path, **tensors),
    ".pkl": lambda path, tensors: path.write_bytes(pickle.dumps(tensors)),
    ".pt": _torch,
    ".h5": _hdf5,
    ".parquet": _arrow,
    ".arrow": _arrow,
    ".csv": _csv,
    ".tsv": _csv,
}


def read(path="out.safetensors"):
    """Numbers as arrays, and text as lists of strings. All of a CSV file is text."""
    if path.endswith(".csv"):
        with open(path, encoding="utf-8-sig", newline="") as file:
            return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
    if path.endswith(".parquet"):
        columns = pq.read_table(path).to_pydict()
        return {name: cells if isinstance(cells[0], str) else np.array(cells) for name, cells in columns.items()}
    tensors = load(path)
    texts = recorded(path).get("text", ())
    return tensors | {name: [bytes(row).rstrip(b"\0").decode() for row in tensors[name]] for name in texts}


def run(command, *more, status=0):
    return call(*command.split(), *more, status=status)


def result(command, *more, path="out.safetensors"):
    run(command, *more, "-o", path)
    return read(path)


def report(command, *more, status=0):
    return run(command, *more, "--json", status=status).lines[0]


def refusal(command, *more, status=1):
    return run(command, *more, status=status).err
