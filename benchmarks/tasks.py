"""Jobs whose plain script needs no torch, or has no flags in common with fusecli."""

from typing import NamedTuple


class Task(NamedTuple):
    script: str  # a function of scripts.py
    inputs: str  # a function of task_files.py
    command: str
    output: str = "result.safetensors"  # none if the result is printed

    @property
    def name(self) -> str:
        return f"task-{self.script.replace('_', '-')}"


_POOL = "aggregate input.safetensors --mode"
TASKS = [
    Task("mean_and_deviation", "batch", f"{_POOL} average,std"),
    Task("class_token_and_mean", "batch", f"{_POOL} cls,average --skip 5 --skip-last 1 --truncate 128"),
    Task("to_csv", "batch", f"{_POOL} average", "result.csv"),
    Task("last_layers", "layers", f"{_POOL} average --layout LBTD --layers -4: --combine mean"),
    Task("mixed_maximum", "layers", f"{_POOL} max --layout LBTD --combine mean"),
    Task("tokens_layers_width", "long_row", f"{_POOL} average --layout TLD"),
    Task("segments", "words", f"{_POOL} average --segments words"),
    Task("padded_with_zeros", "zeros", f"{_POOL} average --pad-value 0"),
    Task("width_one", "signals", f"{_POOL} average"),
    Task("tiny_halves", "tiny_values", f"{_POOL} none --dtype float16"),
    Task("packed", "packed", f"{_POOL} average"),
    Task("list_column", "parquet", "aggregate input.parquet --mode average"),
    Task("hdf5", "hdf5", "aggregate input.h5 --mode average"),
    Task("dataset_per_row", "datasets", "aggregate input.h5 --row-per-tensor --mode average"),
    Task("plain_pickle", "pickled", "aggregate input.pkl --mode average"),
    Task("file_per_row", "folder", "aggregate inputs --mode average --merge"),
    Task("join_by_id", "shuffled_ids", "aggregate --join a.npz b.npz --on id --features x,y --mode none"),
    Task(
        "labels_to_parquet",
        "shuffled_ids",
        "aggregate a.npz --table labels.csv --keep label --mode none",
        "result.parquet",
    ),
    Task("mlp", "mlp", "fuse input.safetensors --weights mlp.safetensors --features x,y --activation gelu"),
    Task("difference", "twins", "diff input.safetensors copy.safetensors --json", ""),
    Task("probe", "labelled_layers", "probe input.safetensors --layout LBTD --target labels --json", ""),
]
