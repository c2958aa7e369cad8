"""A thread that would wait for a busy decoder decodes ahead instead."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from fusecli.base.errors import FileError
from fusecli.files.pieces import Decoder, FileCache


@pytest.mark.parametrize("is_damaged", [False, True])
def test_what_is_decoded_ahead_is_kept_for_its_own_reader(is_damaged):
    is_busy, went_ahead = threading.Event(), threading.Event()

    def slow():
        is_busy.set()
        assert went_ahead.wait(20)
        yield np.full(3, 1, "u1")

    def following():
        went_ahead.set()
        if is_damaged:
            raise FileError("damaged")
        yield np.full(3, 2, "u1")

    with closing(FileCache("file")) as cache, ThreadPoolExecutor(1) as pool:
        first, second = Decoder(cache, 1, slow), Decoder(cache, 1, following)
        first.following = second
        other = pool.submit(first.pieces[0].fetch)
        assert is_busy.wait(20)
        assert first.pieces[0].fetch().tolist() == other.result().tolist() == [1, 1, 1]
        if is_damaged:
            with pytest.raises(FileError, match="damaged"):
                second.pieces[0].fetch()
        else:
            assert second.pieces[0].fetch().tolist() == [2, 2, 2]
        assert second.runs == 1
