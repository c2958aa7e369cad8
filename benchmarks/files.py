"""Writing a case's inputs, and comparing what the two programs made of them."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.cases import Data, Shapes
from benchmarks.plain import Tensors
from fusecli import AttentionFusion

_STORED: dict[str, Callable[[Tensor], Tensor]] = {
    "batch-first": lambda x: x,
    "time-first": lambda x: x.transpose(0, 1),
    "channels-first": lambda x: x.transpose(1, 2).unflatten(2, (2, -1)),
    "channels-last": lambda x: x.unflatten(1, (2, -1)),
}
_CLASSES = 4


def random_tensors(data: Data, shapes: Shapes) -> Tensors:
    tensors = {"labels": torch.randint(_CLASSES, (shapes.rows,))} if data.family == "training" else {}
    for i, shape in enumerate(shapes.features):
        x = torch.randn(shapes.rows, *shape)
        if "labels" in tensors:
            x += torch.randn(_CLASSES, 1, shape[-1])[tensors["labels"]]  # so easy that any correct loop learns it
        if data.padding:
            lengths = torch.randint((shape[0] + 1) // 2, shape[0] + 1, (shapes.rows,))
            real = torch.arange(shape[0]) < lengths[:, None]
            tensors |= (
                {f"x{i}_lengths": lengths} if data.padding == "lengths" else {f"x{i}_attention_mask": real.long()}
            )
            if data.padding == "nan":
                x[~real] = torch.nan
        tensors[f"x{i}"] = _STORED[data.layout](x).contiguous().to(getattr(torch, data.dtype))
    return tensors


def random_fusion(data: Data, shapes: Shapes) -> AttentionFusion:
    fusion = AttentionFusion([f"x{i}" for i in range(len(shapes.features))], "fused", shapes.hidden).eval()
    with torch.no_grad():
        fusion([torch.zeros(1, shape[-1]) for shape in shapes.features])
        for parameter in fusion.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)  # as after training: no bias is 0, and no gain 1
        if data.steep:
            fusion.attention.in_proj_weight[: 2 * shapes.hidden] *= 8
    return fusion


def write_inputs(data: Data, shapes: Shapes, seed: int, folder: Path) -> str:
    """Returns the inputs' names, for a command line that runs in `folder`."""
    torch.manual_seed(seed)
    if shapes.hidden:
        random_fusion(data, shapes).save(folder / "fusion.weights.safetensors")
    if shapes.files > 1:
        (folder / (names := "inputs")).mkdir()
        for i in range(shapes.files):
            save_file(random_tensors(data, shapes), folder / names / f"{i:05}.safetensors")
    else:
        names = _write(random_tensors(data, shapes), data.format, folder)
    os.sync()  # so that the disk is idle while the programs are timed
    return names


def _write(tensors: Tensors, kind: str, folder: Path) -> str:
    if kind in ("npy", "fortran"):
        for name, x in tensors.items():
            np.save(folder / name, np.asarray(x.numpy(), order="F" if kind == "fortran" else "C"))
        return "x?.npy"
    if kind in ("split", "index"):
        shards = {name: f"{name}.safetensors" for name in tensors}
        for name, shard in shards.items():
            save_file({name: tensors[name]}, folder / shard)
        (folder / "input.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        return "x?.safetensors" if kind == "split" else "input.safetensors.index.json"
    savers = {"safetensors": save_file, "pt": torch.save, "npz": lambda tensors, path: np.savez(path, **tensors)}
    savers[kind](tensors, folder / f"input.{kind}")
    return f"input.{kind}"


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Equal to rounding, measured against the largest value."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    tolerance = max(2e-4, torch.finfo(theirs.dtype).eps)
    return bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


def agree(command: str, ours: Path, theirs: Path) -> bool:
    """Each folder holds what a program printed, and its result or a folder of them."""
    if command in ("inspect", "fit"):
        reports = [json.loads((folder / "printed").read_text()) for folder in (ours, theirs)]
        if command == "fit":  # the two draw different batches
            return reports[0]["validation"]["accuracy"] >= reports[1]["validation"]["accuracy"] - 0.05
        pairs = zip(*(report["tensors"] for report in reports), strict=True)
        return all(abs(our[name] - value) < 1e-4 for our, their in pairs for name, value in their.items())
    our_files, their_files = (sorted(folder.rglob("*.safetensors")) for folder in (ours, theirs))
    if not 0 < len(our_files) == len(their_files):
        return False
    pairs = zip(map(load_file, our_files), map(load_file, their_files), strict=True)
    return all(name in our and close(our[name], x) for our, their in pairs for name, x in their.items())
