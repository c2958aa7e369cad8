"""Machine code is kept between runs, and is never run unless it is whole and the user's own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

from fusecli.backends.compiled import halves, jit, kernels
from fusecli.backends.compiled.cache import CachedCode

STORED = np.arange(40, dtype="f2")


@pytest.fixture
def compilations(monkeypatch):
    saved, save = [], CachedCode.save
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("caches"))
    monkeypatch.setattr(CachedCode, "save", lambda *call: saved.append(save(*call)))
    return saved


def widen(target=None):
    floats = np.zeros(len(STORED), "f4")
    kernel = kernels.Kernel(jit.load_function(halves.write_widen, (), target or jit.host()))
    kernel.run(STORED, floats, len(STORED))
    assert floats.tolist() == list(range(len(STORED)))


def test_the_second_run_compiles_nothing(compilations):
    widen()
    widen()
    assert len(compilations) == 1


def test_another_processor_gets_code_of_its_own(compilations):
    widen()
    widen(jit.host()._replace(cpu="generic"))
    assert len(compilations) == len(os.listdir("caches/fusecli")) == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [("compiled/linear.py", "total + so_far", "so_far - total", -0.5), ("base.py", "= 1e-5", "= 12.0", 0.25)],
)
def test_changed_sources_get_new_code(file, old, new, expected):
    if not jit.host().panel:
        pytest.skip("this processor leaves linear layers to BLAS")
    program = """
import numpy as np
from fusecli.backends.base import Band, Norm
from fusecli.backends.compiled.linear import CompiledLinear
print(CompiledLinear([Band(np.ones((32, 1), "f4"), 0)], None, Norm(8), None)(np.ones((1, 1), "f4"))[0, 0])
"""
    source = shutil.copytree(ROOT / "fusecli", Path("fusecli")) / "backends" / file
    assert float(subprocess.check_output([sys.executable, "-Bc", program])) == pytest.approx(0.5, 1e-4)
    source.write_text(source.read_text().replace(old, new) + "\n")
    assert float(subprocess.check_output([sys.executable, "-Bc", program])) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        lambda file: file.write_bytes(file.read_bytes()[:100].ljust(file.stat().st_size, b"\0")),
        lambda file: file.chmod(0o666),
    ],
    ids=["empty", "cut", "zeroed", "open to others"],
)
def test_spoiled_code_is_made_again(spoil, compilations):
    widen()
    spoil(*Path("caches/fusecli").iterdir())
    widen()
    widen()
    assert len(compilations) == 2


def test_another_users_code_is_not_run(compilations, monkeypatch):
    widen()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    widen()
    assert len(compilations) == 2


def test_the_working_folder_is_never_the_cache(compilations, monkeypatch):
    widen()
    monkeypatch.setenv("XDG_CACHE_HOME", "caches")
    widen()
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_done_without(compilations):
    Path("caches").write_text("a file")
    widen()
    widen()
    assert len(compilations) == 2
