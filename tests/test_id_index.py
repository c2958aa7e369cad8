"""Finding rows by their ids, against a dict."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusecli.base.errors import InputError
from fusecli.rows import id_index
from fusecli.rows.id_index import IdIndex

ids = st.text("ab0é", max_size=20).map(str.encode)


def check(stored, wanted):
    rows = {id: row for row, id in enumerate(stored)}
    found = IdIndex(np.array(stored, "S"), "id", "file").rows_of(np.array(wanted, "S"))
    assert found.tolist() == [rows.get(id, -1) for id in wanted]


@given(st.lists(ids, unique=True), st.lists(ids))
def test_it_finds_what_a_dict_finds(stored, others):
    check(stored, [*others, *stored[::-2]])


def test_ids_that_share_a_hash_stay_apart(monkeypatch):
    hashes = id_index._hashes
    monkeypatch.setattr(id_index, "_hashes", lambda ids, seed: hashes(ids, seed) % np.uint64(2 + seed))
    check([b"a", b"b", b"c", b"d"], [str(number).encode() for number in range(50)] + [b"d", b"a", b"c"])


def test_repeats_are_counted_and_the_first_is_named():
    with pytest.raises(InputError, match="2 ids more than once, first 'z'"):
        IdIndex(np.array([b"q", b"z", b"a", b"a", b"z", b"z"]), "id", "file")
