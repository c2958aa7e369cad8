"""A fast path for what caches hold by the thousand: `torch.save(x)` or `torch.save({name: x})`.

torch always writes the same opcodes for these, and matching them halves the cost of opening a file.
"""

import pickle
import re

from fusecli.files.pickles.archive import Archive
from fusecli.files.pickles.storages import STORAGE_DTYPES
from fusecli.files.pickles.torch_tensors import view_of
from fusecli.files.tensors import Tensor

LONGEST_PICKLE_BYTES = 512
_COUNT = rb"(?:K.|M..|J...[\0-\x7f])"
_COUNTS = rb"(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)q." % ((_COUNT,) * 4)
_PICKLE = re.compile(
    rb"\x80\x02(?:\}q\0X(.)\0\0\0([ -~]+)q\x01)?ctorch\._utils\n_rebuild_tensor_v2\nq."
    rb"\(\(X\x07\0\0\0storageq.ctorch\n((?:Float|Half|BFloat16|Double)Storage)\nq.X\x01\0\0\0[0]q."
    rb"X(?:\x03\0\0\0cpu|\x06\0\0\0cuda:\d)q.(%b)tq.Q(%b(?:%b){2})"
    rb"[\x88\x89]ccollections\nOrderedDict\nq.\)Rq.tq.Rq.(?(1)s)\." % (_COUNT, _COUNT, _COUNTS),
    re.DOTALL,
)


def match_one_tensor(pickled: bytes, archive: Archive, folder: bytes, big_endian: bool) -> tuple[str, Tensor] | None:
    """The tensor and its key, which is empty if it has none. It is None for any other pickle."""
    if not (match := _PICKLE.fullmatch(pickled)):
        return None
    key_size, key, kind, count, geometry = match.groups(b"")
    count, offset, shape, strides = pickle.loads(b"(%b%bt." % (count, geometry))  # nothing but counts matched
    dtype, span = STORAGE_DTYPES[kind.decode()], archive.member(folder + b"data/0")
    if len(key) != int.from_bytes(key_size) or span.size != count * dtype.itemsize:
        return None
    return key.decode(), view_of(span, dtype, offset, shape, strides, big_endian)
