"""Every command in docs/sources.md gives the right numbers on files of the form beside it."""

import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import ROOT, call
from reference import assert_close, load, save

COMMANDS = dict(
    re.findall(r"^\| (.+?) \|.*\| `fusecli (.+)` \|$", (ROOT / "docs/sources.md").read_text(), re.MULTILINE)
)
LENGTHS = np.array([9, 4, 7])
MASK = np.arange(9) < LENGTHS[:, None]
LAYERS = np.random.default_rng(0).standard_normal((5, 3, 9, 6), "f4")
X = LAYERS[-1]
ROWS = [row[:length] for row, length in zip(X, LENGTHS, strict=True)]


def means(rows):
    return np.stack([row.mean(0, dtype="f8") for row in rows])


def put(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.update(content)
    elif path.endswith(".pt"):
        torch.save(as_torch(content), path)
    elif path.endswith(".npz"):
        np.savez(path, **content)
    elif path.endswith(".npy"):
        np.save(path, content)
    elif path.endswith(".parquet"):
        pq.write_table(pa.table(content), path)
    elif path.endswith(".len"):
        np.savetxt(path, content, "%d")
    else:
        save(path, content)


def as_torch(value):
    if isinstance(value, dict):
        return {key: as_torch(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_torch, value))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def each(pattern, content_of):
    return {pattern.format(i): content_of(i, row) for i, row in enumerate(ROWS)}


WORDS = np.array([[-1, 0, 0, 1, 1, 1, 2, 2, -1], [-1, 0, 0, -1, *[-1] * 5], [-1, 0, 1, 1, 1, 1, -1, -1, -1]])
AUDIO = np.arange(9 * 320 + 100) < (LENGTHS * 320 + 100)[:, None]
# For each row of the page: its files, and the result.
FORMS = {
    "Transformers, last layer": ({"states.safetensors": {"last_hidden_state": X, "attention_mask": MASK}}, means(ROWS)),
    "Transformers, all layers": (
        {"layers.pt": {"hidden_states": LAYERS, "attention_mask": MASK}},
        means(row[real] for row, real in zip(LAYERS[1:].mean(0), MASK, strict=True)),
    ),
    "Transformers, `generate()`": (
        {"generated.pt": tuple(tuple(step) for step in np.split(LAYERS[2:], [6, 7, 8], 2))},
        means(X),
    ),
    "Transformers, by word": (
        {"words.safetensors": {"last_hidden_state": X, "attention_mask": MASK, "word_ids": WORDS}},
        means(row[ids == word] for row, ids in zip(X, WORDS, strict=True) for word in range(ids.max() + 1)),
    ),
    "Hugging Face `datasets`": ({"dataset.parquet": {"h": [r.tolist() for r in ROWS], "label": LENGTHS}}, means(ROWS)),
    "vLLM": (
        each(
            "requests/{}.safetensors",
            lambda i, row: {"hidden_states": LAYERS[:, i, : len(row)].swapaxes(0, 1), "token_ids": np.arange(len(row))},
        ),
        np.stack([row[-1] for row in ROWS]),
    ),
    "FlashAttention": (
        {"packed.safetensors": {"h": np.vstack(ROWS), "cu_seqlens": np.array([0, 9, 13, 20], "i4")}},
        means(ROWS),
    ),
    "Diffusion trainers": (
        each("captions/{}.npz", lambda i, _: {"t5_out": X[i], "t5_attn_mask": MASK[i], "txt_ids": np.zeros((9, 3))}),
        means(ROWS),
    ),
    "DINOv2 with registers": ({"dino.safetensors": {"h": X}}, np.hstack([X[:, 0], means(X[:, 5:])])),
    "CNNs, such as timm's": ({"maps.npy": X.swapaxes(1, 2).reshape(3, 6, 3, 3)}, means(X)),
    "Video features (I3D)": (each("videos/{}.npy", lambda i, row: np.stack([row, 3 * row], 1)), 2 * means(ROWS)),
    "CLAM, TRIDENT": (
        each("slides/{}.h5", lambda i, row: {"features": row, "coords": 256 * np.ones((len(row), 2), "i8")}),
        means(ROWS),
    ),
    "ESM's `extract.py`": (
        each("proteins/{}.pt", lambda i, row: {"label": f"p{i}", "representations": {33: row}}),
        means(ROWS),
    ),
    "ESM through Transformers": ({"esm.safetensors": {"h": X, "attention_mask": MASK}}, means(r[1:-1] for r in ROWS)),
    "ProtT5": ({"proteins.h5": each("p{}", lambda i, row: row)}, means(ROWS)),
    "wav2vec2, HuBERT": (
        {"speech.safetensors": {"h": X, "attention_mask": AUDIO}},
        np.hstack([means(ROWS), [row.std(0, "f8", ddof=1) for row in ROWS]]),
    ),
    "fairseq's feature dumps": ({"train.npy": np.vstack(ROWS), "train.len": LENGTHS}, means(ROWS)),
    "NeMo": ({"nemo.pt": {"encoded": X.swapaxes(1, 2), "encoded_len": LENGTHS}}, means(ROWS)),
    "SpeechBrain": ({"brain.pt": {"h": X, "wav_lens": (LENGTHS / 9).astype("f4")}}, means(ROWS)),
    "LeRobot": ({"robot.safetensors": {"state": X, "state_is_pad": ~MASK}}, means(ROWS)),
    "`nn.LSTM`": ({"lstm.pt": {"out": X.swapaxes(0, 1), "lengths": LENGTHS}}, np.stack([row[-1] for row in ROWS])),
    "`pad_sequence`": ({"padded.npy": X * MASK[..., None]}, means(ROWS)),
}


@pytest.mark.parametrize("producer", sorted({*COMMANDS, *FORMS}))
def test_the_command_gives_the_right_numbers(producer):
    files, expected = FORMS[producer]
    for path, content in files.items():
        put(path, content)
    output = call(*shlex.split(COMMANDS[producer]), "--json").lines[0]["output"]
    assert_close(load(output)["aggregated"], expected)
