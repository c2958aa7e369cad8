"""Writing the inputs of the tasks, and comparing what the two programs made of them."""

import contextlib
import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

from benchmarks.scripts import INPUT
from benchmarks.tasks import Task


class Inputs:
    """Each method that a task names writes into the working folder. At scale 1, most write about 500 MB."""

    def __init__(self, scale: float, seed: int) -> None:
        self._scale, self._random = scale, np.random.default_rng(seed)

    def _rows(self, rows: int) -> int:
        return max(40, round(rows * self._scale))

    def _values(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, "f4")

    def _lengths(self, rows: int, most: int) -> np.ndarray:
        return self._random.lognormal(np.log(most / 4), 0.6, rows).astype(int).clip(2, most)

    def _mask(self, rows: int, steps: int) -> np.ndarray:
        return np.arange(steps) < self._lengths(rows, steps)[:, None]

    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.cumsum([0, *self._lengths(self._rows(5000), 256)])
        return self._values(offsets[-1], 320), offsets

    def _batch(self) -> np.ndarray:
        return self._values(self._rows(3000), 110, 384)

    def batch(self) -> None:
        save_file({"x": self._batch()}, INPUT)

    def layers(self) -> None:
        rows = self._rows(700)
        save_file({"x": self._values(7, rows, 64, 384), "attention_mask": self._mask(rows, 64)}, INPUT)

    def long_row(self) -> None:
        save_file({"x": self._values(self._rows(12_000), 13, 768)}, INPUT)

    def words(self) -> None:
        x = self._batch()
        save_file({"x": x, "words": (self._random.random(x.shape[:2]) < 0.7).cumsum(1)}, INPUT)

    def zeros(self) -> None:
        x = self._batch()
        save_file({"x": x * self._mask(*x.shape[:2])[..., None]}, INPUT)

    def signals(self) -> None:
        rows = self._rows(400_000)
        save_file({"x": self._values(rows, 250, 1), "attention_mask": self._mask(rows, 250)}, INPUT)

    def tiny_values(self) -> None:
        save_file({"x": 1e-6 * self._values(self._rows(100_000), 768)}, INPUT)

    def packed(self) -> None:
        save_file(dict(zip(("x", "offsets"), self._packed(), strict=True)), INPUT)

    def parquet(self) -> None:
        x, offsets = self._packed()
        steps = pa.ListArray.from_arrays(np.arange(0, x.size + 1, x.shape[1]), x.ravel())
        pq.write_table(pa.table({"x": pa.ListArray.from_arrays(offsets, steps)}), "input.parquet", row_group_size=200)

    def hdf5(self) -> None:
        with h5py.File("input.h5", "w") as file:
            file.create_dataset("x", data=self._batch(), chunks=(4, 110, 384), compression="gzip", compression_opts=1)

    def datasets(self) -> None:
        x, offsets = self._packed()
        with h5py.File("input.h5", "w") as file:
            file.update({f"{i:06}": row for i, row in enumerate(np.split(x, offsets[1:-1]))})

    def pickled(self) -> None:
        Path("input.pkl").write_bytes(pickle.dumps({"x": self._batch()}))

    def folder(self) -> None:
        Path("inputs").mkdir()
        for i, length in enumerate(self._lengths(self._rows(20_000), 64)):
            np.save(f"inputs/{i:07}.npy", self._values(length, 320))

    def shuffled_ids(self) -> None:
        rows = self._rows(1_000_000)
        ids, order = np.char.mod("sample-%07d", self._random.permutation(rows)), self._random.permutation(rows)
        np.savez("a.npz", id=ids, x=self._values(rows, 32))
        np.savez("b.npz", id=ids[order], y=self._values(rows, 32))
        pd.DataFrame({"id": ids[order], "label": order % 10}).to_csv("labels.csv", index=False)

    def mlp(self) -> None:
        rows, weights = self._rows(1000), {}
        save_file({"x": self._values(rows, 100, 384), "y": self._values(rows, 100, 768)}, INPUT)
        for layer, width in (("projections.0", 384), ("projections.1", 768), ("mlp.layers.0", 512)):
            weights |= {f"{layer}.weight": self._values(256, width) / 20, f"{layer}.bias": self._values(256)}
        save_file(weights, "mlp.safetensors")

    def twins(self) -> None:
        x = self._values(self._rows(100_000), 768)
        save_file({"x": x}, INPUT)
        save_file({"x": x * np.float32(1 + 1e-6)}, "copy.safetensors")

    def labelled_layers(self) -> None:
        rows = self._rows(3000)
        x, labels = self._values(7, rows, 16, 384), np.arange(rows) % 8
        x += np.linspace(0, 0.05, 7, dtype="f4")[:, None, None, None] * self._values(8, 1, 384)[labels]
        save_file({"x": x, "attention_mask": self._mask(rows, 16), "labels": labels}, INPUT)


def write_inputs(name: str, scale: float, seed: int, folder: Path) -> int:
    """Returns their bytes."""
    with contextlib.chdir(folder):
        getattr(Inputs(scale, seed), name)()
    os.sync()
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _numbers(task: Task, folder: Path) -> np.ndarray:
    path = folder / task.output
    if path.suffix == ".csv":
        return pd.read_csv(path).to_numpy()
    if path.suffix == ".parquet":
        table = pd.read_parquet(path)
        return np.column_stack([np.stack(table["aggregated"]), table["label"]])
    tensors = load_file(path)
    return next(tensors[name] for name in ("aggregated", "fused", "result") if name in tensors)


def agree(task: Task, ours: Path, theirs: Path) -> bool:
    if task.output:
        a, b = _numbers(task, ours), _numbers(task, theirs)
        return a.shape == b.shape and abs(a - b).max() <= 2e-4 * abs(b).max()
    reports = [json.loads((folder / "printed").read_text()) for folder in (ours, theirs)]
    if task.script == "difference":
        return bool(np.isclose(reports[0]["tensors"][0]["error"], reports[1]["difference"], 1e-3, 0))
    best = [max(one["score"] for one in report["candidates"] if len(one["features"]) == 1) for report in reports]
    # With few rows, a single one is worth more than 0.02.
    return best[0] >= best[1] - max(0.02, 2 * reports[0]["candidates"][0]["error"])
