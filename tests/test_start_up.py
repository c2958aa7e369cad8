"""Start-up is most of a small job, so heavy libraries load only for the jobs that need them."""

import subprocess
import sys

import pytest
from reference import random_tensors, save

HEAVY = {"torch", "pydantic", "rich", "matplotlib", "distributed"}


@pytest.mark.parametrize("command", ["aggregate --mode average --skip 1 --dtype float16", "fuse --hidden-dim 8"])
def test_a_small_job_imports_nothing_heavy(command):
    path = save("in.safetensors", random_tensors(a=(2, 3, 4), b=(2, 3, 5)))
    arguments = [sys.executable, "-X", "importtime", "-m", "fusecli", *command.split(), path]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported and not imported & HEAVY
