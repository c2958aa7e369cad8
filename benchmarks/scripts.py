"""The NumPy, h5py, pandas and scikit-learn scripts that one would write for the tasks in tasks.py, with no checks.

usage: scripts.py FUNCTION OUTPUT, in the folder of the inputs. Each imports only what it needs.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

INPUT = "input.safetensors"


def masked_mean(x: np.ndarray, real: np.ndarray) -> np.ndarray:
    weights = real.astype("f4") / real.sum(1, keepdims=True, dtype="f4")
    return (weights[:, None] @ x)[..., 0, :]


def packed_mean(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.stack([row.mean(0) for row in np.split(x, offsets[1:-1])])


def mean_and_deviation() -> np.ndarray:
    x = load_file(INPUT)["x"]
    return np.hstack([x.mean(1), x.std(1, ddof=1)])


def class_token_and_mean() -> np.ndarray:
    x = load_file(INPUT)["x"][..., :128]
    return np.hstack([x[:, 0], x[:, 5:-1].mean(1)])


def last_layers() -> np.ndarray:
    tensors = load_file(INPUT)
    return masked_mean(tensors["x"][-4:], tensors["attention_mask"]).mean(0)


def mixed_maximum() -> np.ndarray:
    tensors = load_file(INPUT)
    return tensors["x"].mean(0).max(1, where=tensors["attention_mask"][..., None], initial=-np.inf)


def tokens_layers_width() -> np.ndarray:
    return load_file(INPUT)["x"].mean(0).reshape(1, -1)


def segments() -> np.ndarray:
    tensors = load_file(INPUT)
    x, ids = tensors["x"].reshape(-1, tensors["x"].shape[2]), tensors["words"]
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    return np.add.reduceat(x, starts) / np.diff(starts, append=len(x)).astype("f4")[:, None]


def padded_with_zeros() -> np.ndarray:
    x = load_file(INPUT)["x"]
    return masked_mean(x, x.any(2))


def width_one() -> np.ndarray:
    tensors = load_file(INPUT)
    return masked_mean(tensors["x"], tensors["attention_mask"])


def tiny_halves() -> np.ndarray:
    return load_file(INPUT)["x"].astype("f2")


def packed() -> np.ndarray:
    tensors = load_file(INPUT)
    return packed_mean(tensors["x"], tensors["offsets"])


def list_column() -> np.ndarray:
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table("input.parquet")["x"].combine_chunks()
    return packed_mean(rows.values.values.to_numpy().reshape(len(rows.values), -1), rows.offsets.to_numpy())


def hdf5() -> np.ndarray:
    import h5py

    return h5py.File("input.h5")["x"][:].mean(1)


def dataset_per_row() -> np.ndarray:
    import h5py

    return np.stack([dataset[:].mean(0) for dataset in h5py.File("input.h5").values()])


def plain_pickle() -> np.ndarray:
    import pickle

    return pickle.loads(Path("input.pkl").read_bytes())["x"].mean(1)


def file_per_row() -> np.ndarray:
    return np.stack([np.load(path).mean(0) for path in sorted(Path("inputs").iterdir())])


def join_by_id() -> np.ndarray:
    import pandas as pd

    a, b = np.load("a.npz"), np.load("b.npz")
    pairs = pd.DataFrame({"id": a["id"]}).merge(pd.DataFrame({"id": b["id"]}).reset_index(), how="left", on="id")
    return np.hstack([a["x"], b["y"][pairs["index"]]])


def labels_to_parquet(output: str) -> None:
    import pandas as pd

    a = np.load("a.npz")
    rows = pd.DataFrame({"id": a["id"], "aggregated": list(a["x"])})
    rows.merge(pd.read_csv("labels.csv"), how="left", on="id").to_parquet(output)


def to_csv(output: str) -> None:
    import pandas as pd

    pd.DataFrame(load_file(INPUT)["x"].mean(1)).add_prefix("aggregated_").to_csv(output, index=False)


def mlp() -> np.ndarray:
    import torch
    from torch.nn import functional

    tensors, weights = (
        {name: torch.from_numpy(x) for name, x in load_file(path).items()} for path in (INPUT, "mlp.safetensors")
    )

    def linear(x: torch.Tensor, layer: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])

    joined = torch.cat([linear(tensors[name], f"projections.{i}") for i, name in enumerate("xy")], -1)
    return functional.gelu(linear(joined, "mlp.layers.0")).numpy()


def difference() -> None:
    a, b = load_file(INPUT)["x"], load_file("copy.safetensors")["x"]
    cosines = np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    print(json.dumps({"difference": float(abs(a - b).max() / abs(a).max()), "cosine": float(cosines.min())}))


def probe() -> None:
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    tensors, scores = load_file(INPUT), []
    real, model = tensors["attention_mask"], make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(-1, 6, 8)))
    for x in tensors["x"]:
        last, maximum = x[np.arange(len(x)), real.sum(1) - 1], x.max(1, where=real[..., None], initial=-np.inf)
        for pooled in (last, x[:, 0], masked_mean(x, real), maximum):
            scores.append(cross_val_score(model, pooled, tensors["labels"], scoring="balanced_accuracy").mean())
    print(json.dumps({"candidates": [{"features": ["x"], "score": max(scores)}]}))


if __name__ == "__main__":
    script, output = globals()[sys.argv[1]], sys.argv[2]
    result = script(output) if script.__code__.co_argcount else script()
    if result is not None:
        save_file({"result": np.ascontiguousarray(result)}, output)
