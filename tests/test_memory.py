"""The NumPy backend stays under 300 MB beyond the weights, whatever the size of the input and the number of cores."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASURED_RUN = """
import atexit, os, sys
os.sched_getaffinity = lambda _: range(32)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]))
from fusecli.cli.app import run
run(sys.argv[1:])
"""
FUSE = "fuse --hidden-dim 32 --heads 1"
JOBS = {
    "many-rows": ("aggregate --mode average,max", {"a": (16384, 256, 128)}),
    "one-long-row": ("aggregate --mode weighted-mean --padding-mask m", {"a": (1, 4_000_000, 32), "m": (1, 4_000_000)}),
    "last-of-tiny-steps": ("aggregate --padding-mask m", {"a": (200_000, 512, 1), "m": (200_000, 512)}),
    "wide-rows": ("aggregate --mode sum,max --normalize --dtype float64", {"a": (40, 2, 2_000_000)}),
    "short-rows": ("aggregate --mode std,max,average --normalize", {"a": (30_000, 2, 512)}),
    "short-rows-summed": ("aggregate --mode average,sum --normalize", {"a": (13_000, 64, 512)}),
    "own-mask": ("aggregate --mode average --pad-value 1", {"a": (256, 256, 2048)}),
    "own-mask-time-first": ("aggregate --mode max --pad-value 1 --layout time-first", {"a": (2048, 1024, 64)}),
    "own-mask-of-keys": (f"{FUSE} --pad-value 1", {"a": (256, 1, 32), "b": (256, 256, 2048)}),
    "long-masks": ("aggregate --mode sum --padding-mask m", {"a": (128, 1_000_000, 1), "m": (128, 1_000_000)}),
    "flatten": ("aggregate --mode flatten --normalize", {"a": (2, 500_000, 64), "b": (2, 500_000, 64)}),
    "time-first": ("aggregate --mode average --layout time-first", {"a": (512, 2048, 128)}),
    "channels-first": ("aggregate --mode last,max --layout channels-first", {"a": (2, 64, 1024, 1024)}),
    "long-attention": (FUSE, {"a": (1, 20_000, 32), "b": (1, 20_000, 32)}),
    "many-keys": (FUSE, {"a": (1, 4, 32), "b": (1, 4_000_000, 32)}),
    "attention-weights": (f"{FUSE} --attention", {"a": (1, 10_000, 32), "b": (1, 10_000, 32)}),
    "weights-of-many-rows": (
        "fuse --hidden-dim 256 --attention",
        {"a": (200, 1, 8), "b": (200, 1024, 8), "c": (200, 1024, 8)},
    ),
    "narrow-tokens": ("fuse --hidden-dim 512 --heads 8", {"a": (8000, 32, 64), "b": (8000, 64, 32)}),
    "wide-weights": ("fuse --hidden-dim 2048 --heads 4", {f"x{i}": (260, 2048) for i in range(6)}),
    "many-features": (FUSE, {f"pad_{i}_x": (2, 2, 4) for i in range(4000)}),
    "many-tokens": ("fuse --hidden-dim 128", {"a": (1024, 196, 192), "b": (1024, 64, 768)}),
}


def write_zeros(path, shapes):
    """A sparse file, which takes neither time nor disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@pytest.mark.parametrize("job", JOBS)
def test_peak_memory(job):
    command, shapes = JOBS[job]
    write_zeros("in.safetensors", shapes)
    arguments = [*command.split(), "in.safetensors", "-o", "out.safetensors", "--device", "cpu", "-q"]
    done = subprocess.run([sys.executable, "-c", MEASURED_RUN, *arguments], capture_output=True, text=True)
    for name in ("in.safetensors", "out.safetensors"):  # pytest would keep them
        Path(name).unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
    hidden = int(arguments[arguments.index("--hidden-dim") + 1]) if "--hidden-dim" in arguments else 0
    weight_bytes = 4 * hidden * (4 * hidden + sum(shape[-1] for shape in shapes.values()))
    assert int(done.stdout) * 1024 - weight_bytes < 300e6
