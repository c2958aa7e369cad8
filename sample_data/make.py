"""Make the sample files from scikit-learn's copy of the UCI handwritten digits (see README.md in this folder).

usage: python sample_data/make.py [FOLDER]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

CREDIT = {
    "source": "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI Machine Learning Repository",
    "license": "CC BY 4.0",
}
HELD_OUT = 360


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Images in [0, 1] and their labels, in a fixed random order. The first HELD_OUT are never trained on."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.images))
    return (data.images[order] / 16).astype(np.float32), data.target[order].astype(np.int64)


def with_positions(tokens: np.ndarray) -> np.ndarray:
    """Attention doesn't see order, so each token is followed by a one-hot of its position."""
    images, count, _ = tokens.shape
    return np.concatenate([tokens, np.broadcast_to(np.eye(count, dtype=np.float32), (images, count, count))], -1)


def features(images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each image as its 8 rows, and as its 4 pairs of columns."""
    column_pairs = images.swapaxes(1, 2).reshape(-1, 4, 16)
    return {"rows": with_positions(images), "columns": with_positions(column_pairs), "labels": labels}


def scales(images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The outputs of three untrained LSTMs, which read every row of an image, every second and every fourth."""
    torch.manual_seed(0)
    outputs = {"labels": labels}
    for stride in (1, 2, 4):
        lstm = torch.nn.LSTM(input_size=8, hidden_size=32, batch_first=True).requires_grad_(False)
        outputs[f"scale_{stride}"] = lstm(torch.from_numpy(images[:, ::stride]))[0].contiguous().numpy()
    return outputs


def save_one_by_one(images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    """A file for each image, and a table of their labels in another order."""
    (folder / "digits").mkdir(exist_ok=True)
    for i, image in enumerate(images):
        np.save(folder / f"digits/{i:03}.npy", image)
    lines = [f"{i:03},{labels[i]}\n" for i in np.argsort(labels, kind="stable")]
    (folder / "labels.csv").write_text("".join(["id,digit\n", *lines]))


def main(folder: Path) -> None:
    images, labels = digits()
    save_one_by_one(images[:8], labels[:8], folder)
    save_file(scales(images[:32], labels[:32]), folder / "scales.safetensors", CREDIT)
    save_file(features(images[:HELD_OUT], labels[:HELD_OUT]), folder / "features.safetensors", CREDIT)
    with tempfile.TemporaryDirectory() as scratch:
        training = Path(scratch, "training.safetensors")
        save_file(features(images[HELD_OUT:], labels[HELD_OUT:]), training)
        fit = [sys.executable, "-m", "fusecli", "fit", training, "--target", "labels", "--hidden-dim", "64"]
        subprocess.run([*fit, "--query", "rows", "--force", "-o", folder / "fusion.weights.safetensors"], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
