"""Machine code is kept between runs, and is never run unless it is whole and the user's own."""

import os
from pathlib import Path

import numpy as np
import pytest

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
    kernel = kernels.Kernel(jit.compile_function(halves.write_widen(), target or jit.host()))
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
