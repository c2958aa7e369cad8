"""Files written by torch.save."""

import os

from fusecli.base.errors import FileError
from fusecli.files.pickles.archive import HEAD_BYTES, Archive
from fusecli.files.pickles.one_tensor import LONGEST_PICKLE_BYTES, match_one_tensor
from fusecli.files.pickles.records import unpickle
from fusecli.files.pickles.spans import Span, report_damage
from fusecli.files.pickles.storages import Storages, load_legacy
from fusecli.files.pickles.walk import add_tensors
from fusecli.files.source import Source, check_expansion, truncated
from fusecli.files.stores import OpenFile


def read_torch(source: Source, file: OpenFile) -> None:
    head = os.pread(file.descriptor, HEAD_BYTES, 0)
    with report_damage(file.path):
        if head.startswith(b"PK"):
            _read_archive(source, file, Archive(file, head))
            return
        try:
            content, storages = load_legacy(Span(file, 0, file.status.st_size))
        except EOFError as error:
            raise truncated(file, "its pickles promise more") from error
        add_tensors(source, file, content, storages)


def _read_archive(source: Source, file: OpenFile, archive: Archive) -> None:
    folder = _find_folder(archive)
    order = archive.member(folder + b"byteorder").read(0, 8) if folder + b"byteorder" in archive.entries else b"little"
    if order not in (b"little", b"big"):
        raise ValueError(f"its byte order is {order!r}")
    pickled, big_endian = archive.member(folder + b"data.pkl"), order == b"big"
    if pickled.size <= LONGEST_PICKLE_BYTES and (only := match_one_tensor(pickled.read(), archive, folder, big_endian)):
        key, tensor = only
        check_expansion(tensor.nbytes, file)
        source.add(key or source.stem, tensor)
        return
    content, _, _ = unpickle(pickled)
    storages = Storages(lambda key: archive.member(folder + b"data/" + key.encode()), big_endian)
    add_tensors(source, file, content, storages)


def _find_folder(archive: Archive) -> bytes:
    for name in archive.entries:
        if name.endswith(b"/data.pkl"):
            folder = name.removesuffix(b"data.pkl")
            if folder + b"constants.pkl" in archive.entries:
                raise FileError(
                    "this is a TorchScript archive, which holds a program",
                    "If you trust it, save its tensors with the torch that wrote it: "
                    "torch.save(torch.jit.load(FILE).state_dict(), NEW).",
                )
            return folder
    raise FileError("this zip archive wasn't written by torch.save", "Unpack it, and name the files inside.")
