"""Both operations in plain NumPy, a row at a time and sharing no code with fusecli, and helpers to compare with them.

A mask here is an array in which True is real, or None where there is no padding.
"""

import ctypes
import json
import math
import mmap
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from conftest import call
from safetensors import deserialize, safe_open
from safetensors.torch import save_file

POOLINGS = {
    "last": lambda steps: steps[-1],
    "concat": lambda steps: steps[-1],
    "first": lambda steps: steps[0],
    "sum": lambda steps: steps.sum(0),
    "average": lambda steps: steps.mean(0),
    "max": lambda steps: steps.max(0),
    "weighted-mean": lambda steps: np.average(steps, 0, np.arange(1, len(steps) + 1)),
    "sqrt-mean": lambda steps: steps.sum(0) / math.sqrt(len(steps)),
    "std": lambda steps: steps.std(0, ddof=min(1, len(steps) - 1)),
    "cls": lambda steps: steps[0],
}


def aggregate(
    scales,
    mode="last",
    masks=None,
    skip=0,
    normalize=False,
    normalize_each=False,
    bidirectional=False,
    skip_last=0,
    truncate=None,
    combine="concat",
):
    """In float64. `flatten` always pads, and a row with no real step is zeros."""
    scales = [np.asarray(scale, "f8")[..., :truncate] for scale in scales]
    scales, unskipped, weights = _combined(scales, _reals(scales, masks), combine)
    reals = [_trimmed(real, skip, skip_last) for real in unskipped]
    each = _unit if normalize_each else lambda part, *axes: part
    if mode == "none":
        by_mode = [[each(scale) for scale in scales]]
    elif mode in ("flatten", "sequence"):
        parts = [np.zeros((len(x), max(scale.shape[1] for scale in scales), x.shape[2])) for x in scales]
        for part, scale, real in zip(parts, scales, reals, strict=True):
            part[:, : scale.shape[1]] = np.where(real[..., None], scale, 0)
        by_mode = [[each(part, (1, 2) if mode == "flatten" else 2) for part in parts]]
    else:
        by_mode = []
        for one in mode.split(","):
            pairs = zip(scales, unskipped if one == "cls" else reals, strict=True)
            by_mode.append([each(_pool(*pair, one, bidirectional)) for pair in pairs])
    if weights:
        by_mode = [[np.tensordot(weights, parts, 1)] for parts in by_mode]
    if combine == "stack":
        joined = np.concatenate([np.stack(parts, 1) for parts in by_mode], -1)
    else:
        joined = np.concatenate([part for parts in by_mode for part in parts], -1)
    if mode == "flatten":
        joined = joined.reshape(len(joined), joined.shape[1] * joined.shape[2])
    return _unit(joined) if normalize else joined


def _combined(scales, reals, combine):
    """The scales and their masks after what happens step by step, and the weights of any mixing that is left."""
    if combine in ("concat", "stack"):
        return scales, reals, None
    if combine == "steps":
        return [np.concatenate(scales, 1)], [np.concatenate(reals, 1)], None
    weights = {"mean": [1 / len(scales)] * len(scales), "sum": [1] * len(scales)}.get(combine, combine)
    if scales[0].ndim == 3 and all(np.array_equal(real, reals[0]) for real in reals):
        return [np.tensordot(weights, scales, 1)], reals[:1], None
    return scales, reals, weights


def _trimmed(real, skip, skip_last):
    rank = real.cumsum(-1)
    return real & (rank > skip) & (rank <= real.sum(-1, keepdims=True) - skip_last)


def by_segment(scales, ids, mode, mask=None, skip=0, skip_last=0, **options):
    """The pooled segments, and each one's row and id."""
    real = _trimmed(_reals(scales, [mask] * len(scales))[0], skip, skip_last) & (ids >= 0)
    rows, segments = np.unique(np.column_stack([real.nonzero()[0], ids[real]]), axis=0).T
    masks = [real[rows] & (ids[rows] == segments[:, None])] * len(scales)
    return aggregate([scale[rows] for scale in scales], mode, masks, **options), rows, segments


def _reals(features, masks):
    pairs = zip(features, masks or [None] * len(features), strict=True)
    return [np.ones(x.shape[:-1], bool) if mask is None else np.asarray(mask, bool) for x, mask in pairs]


def _pool(scale, real, mode, bidirectional):
    pooled, half = np.zeros((len(scale), scale.shape[2])), scale.shape[2] // 2
    for row in np.flatnonzero(real.any(1)):
        steps = scale[row, real[row]]
        pooled[row] = POOLINGS[mode](steps)
        if bidirectional and mode == "last":
            pooled[row, half:] = steps[0, half:]
    return pooled


def _unit(values, axes=-1):
    length = np.sqrt((values**2).sum(axes, keepdims=True))
    return values / np.where(length == 0, 1, length)


def fuse(features, weights, heads, query=0, masks=None, residual=True, dtype="f8"):
    """The result and the head-averaged attention. With `dtype` f4, it shows what the definition loses to rounding."""
    weights = {name: np.asarray(values, dtype) for name, values in weights.items()}
    tokens, reals = [], []
    for i, (feature, real) in enumerate(zip(features, _reals(features, masks), strict=True)):
        x = np.where(real[..., None], feature, 0).astype(dtype)
        x = x @ weights[f"projections.{i}.weight"].T + weights[f"projections.{i}.bias"]
        if f"norms.{i}.weight" in weights:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x * weights[f"norms.{i}.weight"] + weights[f"norms.{i}.bias"]
        tokens.append(x[:, None] if x.ndim == 2 else x)
        reals.append(real[:, None] if x.ndim == 2 else real)
    queries, query_real = tokens.pop(query), reals.pop(query)[..., None]
    fused, attention = queries, np.zeros((*queries.shape[:-1], sum(key.shape[-2] for key in tokens)), dtype)
    if tokens:
        keys, key_real = np.concatenate(tokens, -2), np.concatenate(reals, -1)
        fused = queries.copy() if residual else np.zeros_like(queries)
        for row in zip(*np.nonzero(key_real.any(-1)), strict=True):
            attended, shares = _attend(queries[row], keys[row][key_real[row]], weights, heads)
            fused[row] += attended
            attention[row][:, key_real[row]] = shares
    return (fused * query_real).reshape(*features[query].shape[:-1], fused.shape[-1]), attention * query_real


def _attend(queries, keys, weights, heads):
    matrices, biases = (np.split(weights[f"attention.in_proj_{part}"], 3) for part in ("weight", "bias"))
    q, k, v = (
        (x @ matrix.T + bias).reshape(len(x), heads, -1).swapaxes(0, 1)
        for x, matrix, bias in zip((queries, keys, keys), matrices, biases, strict=True)
    )
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    shares = np.exp(scores - scores.max(2, keepdims=True))
    shares /= shares.sum(2, keepdims=True)
    mixed = (shares @ v).swapaxes(0, 1).reshape(len(queries), -1)
    return mixed @ weights["attention.out_proj.weight"].T + weights["attention.out_proj.bias"], shares.mean(0)


def random_tensors(seed=0, **shapes):
    generator = np.random.default_rng(seed)
    return {name: generator.standard_normal(shape, "f4") for name, shape in shapes.items()}


def random_mask(shape, seed=0):
    """Scattered padding that leaves each row a real step."""
    draws = np.random.default_rng(seed).random(shape)
    return (draws < 0.6) | (draws == draws.min(-1, keepdims=True))


def leading_mask(counts, steps):
    return np.arange(steps) < np.asarray(counts)[:, None]


def random_weights(widths, hidden, norm=True, seed=0):
    """A state dict in which, unlike a fresh module's, no bias is zero and no gain is one."""
    shapes = {"attention.in_proj_weight": (3 * hidden, hidden), "attention.in_proj_bias": 3 * hidden}
    shapes |= {"attention.out_proj.weight": (hidden, hidden), "attention.out_proj.bias": hidden}
    for i, width in enumerate(widths):
        shapes |= {f"projections.{i}.weight": (hidden, width), f"projections.{i}.bias": hidden}
        shapes |= {f"norms.{i}.weight": hidden, f"norms.{i}.bias": hidden} if norm else {}
    weights = random_tensors(seed + 1000, **shapes)
    for name, values in weights.items():
        values *= values.shape[1] ** -0.5 if values.ndim == 2 else 0.3
        values += name.startswith("norms") and name.endswith("weight")
    return weights


def save(path, tensors, metadata=None):
    """NumPy arrays, or torch tensors for the types that NumPy lacks."""
    if any(hasattr(x, "contiguous") for x in tensors.values()):
        copies = {name: x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for name, x in tensors.items()}
        save_file({name: x.contiguous().clone() for name, x in copies.items()}, path, metadata)
    else:
        safetensors.numpy.save_file({name: np.array(x, order="C") for name, x in tensors.items()}, path, metadata)
    return path


def load(path):
    """NumPy arrays; bfloat16 comes as float32."""
    arrays = {}
    for name, stored in sorted(deserialize(Path(path).read_bytes())):
        kind, data = stored["dtype"], bytes(stored["data"])
        if kind == "BF16":
            values = (np.frombuffer(data, "u2").astype("u4") << 16).view("f4")
        else:
            values = np.frombuffer(data, "?" if kind == "BOOL" else f"{kind[0].lower()}{int(kind[1:]) // 8}")
        arrays[name] = values.reshape(stored["shape"]).copy()
    return arrays


def texts(padded_bytes):
    return [bytes(row).rstrip(b"\0").decode() for row in padded_bytes]


def recorded(path="out.safetensors"):
    """What a result says about itself."""
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["fusecli"])


def run_on(command, tensors, *flags, status=0):
    """Run a command from in.safetensors, which is made of `tensors`, to out.safetensors."""
    return call(command, save("in.safetensors", tensors), "-o", "out.safetensors", *flags, status=status)


def output_of(command, tensors, *flags):
    run_on(command, tensors, "--quiet", *flags)
    return load("out.safetensors")


def error_of(command, tensors, *flags, status=1):
    """The message, with its line breaks undone."""
    return " ".join(run_on(command, tensors, *flags, status=status).err.split())


def flags_of(options):
    """The flags for some keywords of `aggregate`."""
    flags = []
    for name, value in options.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(",".join(map(str, value)) if isinstance(value, tuple) else value)
    return flags


def weights_flags(weights, heads, names, query):
    """Save a bare state dict, and give the flags that it needs."""
    path = save("block.safetensors", weights)
    return ["--weights", path, "--heads", heads, "--features", ",".join(names), "--query", query]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def fenced(array, side):
    """A copy that touches an unreadable page on one side."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + size - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy
