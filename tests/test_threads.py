"""What a job reports doesn't depend on the timing of its threads."""

import threading

import numpy as np
import pytest
from reference import error_of

from fusecli.backends.base import Budget
from fusecli.backends.choice import start_backend
from fusecli.backends.numpy_backend import NumpyBackend
from fusecli.base.cores import usable_cores


@pytest.mark.skipif(usable_cores() < 2, reason="one core runs one block at a time")
@pytest.mark.parametrize("slow_row", [0, 1])
def test_the_first_bad_row_is_reported_whichever_thread_fails_first(slow_row, monkeypatch):
    values = np.arange(1, 3, dtype="f4").repeat(12).reshape(2, 3, 4)
    values[:, 1, 1] = np.nan
    both_started, load = threading.Barrier(2), NumpyBackend.load
    waited = set()

    def delayed(self, stored, *arguments):
        if (row := int(stored.flat[0]) - 1) not in waited:
            waited.add(row)
            both_started.wait(10)
            threading.Event().wait(0.2 * (row == slow_row))
        return load(self, stored, *arguments)

    monkeypatch.setattr(NumpyBackend, "load", delayed)
    monkeypatch.setattr(start_backend("numpy", "cpu"), "budget", Budget(12, 12, 12, 4, total_bytes=1 << 30))
    assert "row 0" in error_of("aggregate", {"x": values}, "--mode", "sum")
