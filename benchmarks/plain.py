"""The torch scripts that one would write without fusecli: load, compute, save, with no checks.

They take fusecli's flags so that one command line serves both. Features are named x0, x1 and so on.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor, nn
from torch.nn import functional

Tensors = dict[str, Tensor]
Masks = Sequence[Tensor | None]

POOL: dict[str, Callable[[Tensor], Tensor]] = {
    "last": lambda x: x[:, -1],
    "concat": lambda x: x[:, -1],
    "first": lambda x: x[:, 0],
    "sum": lambda x: x.sum(1),
    "average": lambda x: x.mean(1),
    "max": lambda x: x.amax(1),
    "sqrt-mean": lambda x: x.sum(1) / x.shape[1] ** 0.5,
    "weighted-mean": lambda x: weighted(x, torch.arange(1, x.shape[1] + 1, device=x.device)[None]),
    "none": lambda x: x,
}
POOL_MASKED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "last": lambda x, real: x[torch.arange(len(x)), real.sum(1) - 1],
    "average": lambda x, real: zeroed(x, real).sum(1) / real.sum(1, keepdim=True),
    "max": lambda x, real: x.masked_fill(~real[..., None], -torch.inf).amax(1),
    "weighted-mean": lambda x, real: weighted(x, real.cumsum(1) * real),
}
BATCH_FIRST: dict[str, Callable[[Tensor], Tensor]] = {
    "batch-first": lambda x: x,
    "time-first": lambda x: x.transpose(0, 1),
    "channels-first": lambda x: x.flatten(2).transpose(1, 2),
    "channels-last": lambda x: x.flatten(1, -2),
}


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def zeroed(x: Tensor, real: Tensor | None) -> Tensor:
    return x if real is None else x.masked_fill(~real[..., None], 0)


class Fusion(nn.Module):
    """The first feature attends over the others."""

    def __init__(self, widths: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, hidden) for width in widths)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in widths)
        self.attention = nn.MultiheadAttention(hidden, 8, dropout=0.1, batch_first=True)

    def forward(self, features: Sequence[Tensor], masks: Masks, attention: bool = False) -> tuple[Tensor, Tensor]:
        layers = zip(self.projections, self.norms, features, masks, strict=True)
        encoded = [norm(project(zeroed(x, real))) for project, norm, x, real in layers]
        query, *others = (x[:, None] if x.ndim == 2 else x.flatten(0, -3) for x in encoded)
        keys = torch.cat(others, 1) if len(others) > 1 else others[0]
        padding = None if masks[1] is None else ~torch.cat(masks[1:], 1)
        attended, weights = self.attention(query, keys, keys, padding, need_weights=attention)
        return zeroed((query + attended).view_as(encoded[0]), masks[0]), weights


def read(path: Path) -> Tensors:
    if path.name == "-":
        return load(sys.stdin.buffer.read())
    match path.suffix:
        case ".json":
            shards = set(json.loads(path.read_text())["weight_map"].values())
            return {name: x for shard in shards for name, x in load_file(path.with_name(shard)).items()}
        case ".npy":
            return {path.stem: torch.from_numpy(np.load(path))}
        case ".npz":
            return {name: torch.from_numpy(x) for name, x in np.load(path).items()}
        case ".pt":
            return torch.load(path)
    return load_file(path)


def write(tensors: Tensors, path: Path) -> None:
    tensors = {name: x.contiguous().cpu() for name, x in tensors.items()}
    if path.name == "-":
        sys.stdout.buffer.write(save(tensors))
    else:
        save_file(tensors, path)


def unpack(tensors: Tensors, device: str, layout: str = "batch-first") -> tuple[list[Tensor], Masks]:
    """The features, and their masks."""
    features, masks = [], []
    for name in sorted(name for name in tensors if name[1:].isdigit()):
        x, real = BATCH_FIRST[layout](tensors[name].to(device)), tensors.get(f"{name}_attention_mask")
        if f"{name}_lengths" in tensors:
            real = torch.arange(x.shape[1]) < tensors[f"{name}_lengths"][:, None]
        features.append(x if x.dtype == torch.float64 else x.float())
        masks.append(None if real is None else real.to(device).bool())
    return features, masks


def aggregate(scales: Sequence[Tensor], masks: Masks, flags: argparse.Namespace) -> Tensors:
    pairs = [(x[:, flags.skip :], real) for x, real in zip(scales, masks, strict=True)]
    if flags.mode in ("flatten", "sequence"):
        steps = max(x.shape[1] for x in scales)
        parts = [zeroed(*pair) for pair in pairs]
        parts = [x if x.shape[1] == steps else functional.pad(x, (0, 0, 0, steps - x.shape[1])) for x in parts]
    elif flags.bidirectional:
        parts = [half for x in scales for half in (x[:, -1].chunk(2, 1)[0], x[:, 0].chunk(2, 1)[1])]
    else:
        modes = flags.mode.split(",")
        parts = [POOL[mode](x) if real is None else POOL_MASKED[mode](x, real) for mode in modes for x, real in pairs]
    result = torch.cat([functional.normalize(x, dim=-1) for x in parts] if flags.normalize_each else parts, -1)
    result = result.flatten(1) if flags.mode == "flatten" else result
    result = functional.normalize(result, dim=-1) if flags.normalize else result
    return {"aggregated": result.to(getattr(torch, flags.dtype)) if flags.dtype else result}


@torch.inference_mode()
def transform(flags: argparse.Namespace) -> None:
    """aggregate or fuse, for one job or a folder of them."""
    if flags.weights:
        state = load_file(flags.weights)
        shapes = [x.shape for name, x in sorted(state.items()) if name.startswith("projections") and x.ndim == 2]
        fusion = Fusion([width for _, width in shapes], shapes[0][0]).eval().to(flags.device)
        fusion.load_state_dict(state)

    def result(paths: Sequence[Path]) -> Tensors:
        tensors = {name: x for path in paths for name, x in read(path).items()}
        features, masks = unpack(tensors, flags.device, flags.layout)
        if not flags.weights:
            return aggregate(features, masks, flags)
        fused, weights = (fusion.double() if features[0].itemsize == 8 else fusion)(features, masks, flags.attention)
        return {"fused": fused, "attention": weights} if flags.attention else {"fused": fused}

    if not flags.inputs[0].is_dir():
        write(result(flags.inputs), flags.output)
    elif flags.merge:
        parts = [result([path])["aggregated"] for path in sorted(flags.inputs[0].iterdir())]
        write({"aggregated": torch.cat(parts)}, flags.output)
    else:
        flags.output.mkdir()
        for path in flags.inputs[0].iterdir():
            write(result([path]), flags.output / path.name)


def inspect(flags: argparse.Namespace) -> None:
    found = []
    for _, x in sorted(read(flags.inputs[0]).items()):
        values = {"min": x.min(), "max": x.max(), "mean": x.mean(), "std": x.std(correction=0), "nan": x.isnan().sum()}
        found.append({name: value.item() for name, value in values.items()})
    print(json.dumps({"tensors": found}))


def fit(flags: argparse.Namespace) -> None:
    tensors = read(flags.inputs[0])
    (features, masks), labels = unpack(tensors, flags.device), tensors[flags.target].to(flags.device)
    fusion = Fusion([x.shape[-1] for x in features], flags.hidden_dim)
    head = nn.Linear(flags.hidden_dim, int(labels.max()) + 1)
    model = nn.ModuleList([fusion, head]).to(flags.device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    validation, training = torch.randperm(len(labels)).tensor_split([max(1, round(0.15 * len(labels)))])

    def logits(rows: Tensor) -> Tensor:
        return head(fusion([x[rows] for x in features], masks)[0].mean(1))

    for _ in range(flags.epochs):
        model.train()
        for rows in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            functional.cross_entropy(logits(rows), labels[rows]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum(int((logits(rows).argmax(1) == labels[rows]).sum()) for rows in validation.split(64))
    write(model.state_dict(), flags.output)
    print(json.dumps({"validation": {"accuracy": right / len(validation)}}))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    parser.add_argument("inputs", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path)
    for name in ("pad", "normalize", "normalize-each", "bidirectional", "attention", "join", "merge", "stats", "json"):
        parser.add_argument(f"--{name}", action="store_true")
    defaults = {"mode": "", "layout": "batch-first", "dtype": "", "weights": "", "target": "", "device": "cpu"}
    for name, default in (defaults | {"skip": 0, "hidden-dim": 0, "epochs": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    flags = parser.parse_args()
    {"inspect": inspect, "fit": fit}.get(flags.command, transform)(flags)


if __name__ == "__main__":
    main()
