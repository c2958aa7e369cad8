"""Finding a zip archive's members. Python's zipfile takes longer than all else in opening a small torch file."""

import os
from functools import partial
from struct import Struct, unpack_from

from fusecli.base.errors import FileError
from fusecli.files.pickles.spans import CHUNK_BYTES, Span, report_damage
from fusecli.files.source import check_expansion, check_header_size, truncated
from fusecli.files.stores import DeferredStore, MemoryStore, OpenFile, Store

# The fields that matter, from PKWARE's APPNOTE.TXT, section 4.3.
_END = Struct("<12xII2x")  # the directory's size and address
_END_64 = Struct("<40xQQ20x")  # the same, and the locator that follows
_ENTRY = Struct("<8xHH4xIIIHHH8xI")
_ENTRY_LENGTHS, _ENTRY_BYTES = Struct("<28xHHH"), _ENTRY.size
_LOCAL_HEADER = Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_STORED, _DEFLATED, _ENCRYPTED_FLAG = 0, 8, 1
# A file of one tensor has all its headers in the first so many bytes, and its directory in as many at the end.
HEAD_BYTES = 1536
_LONGEST_TAIL_BYTES = 66_000  # with a comment


class Archive:
    def __init__(self, file: OpenFile, head: bytes) -> None:
        self._file, self._head, self._inflated_bytes = file, head, 0
        directory, self._members_end = self._read_directory()
        self._directory = directory
        self.entries: dict[bytes, int] = {}  # by name, where each is in the directory
        at, size = 0, len(directory)
        while at < size:
            name_bytes, extra_bytes, comment_bytes = _ENTRY_LENGTHS.unpack_from(directory, at)
            name_end = at + _ENTRY_BYTES + name_bytes
            self.entries[directory[at + _ENTRY_BYTES : name_end]] = at
            at = name_end + extra_bytes + comment_bytes

    def _read_directory(self) -> tuple[bytes, int]:
        descriptor, file_size = self._file.descriptor, self._file.status.st_size
        for tail_bytes in (HEAD_BYTES, _LONGEST_TAIL_BYTES):
            start = file_size - tail_bytes if file_size > tail_bytes else 0
            tail = os.pread(descriptor, tail_bytes, start)
            if (at := tail.rfind(b"PK\x05\x06", _END_64.size, len(tail) - _END.size + 4)) < 0:
                continue
            is_last, layout = at + _END.size == len(tail), _END
            if tail.startswith(b"PK\x06\x06", at - _END_64.size):
                at, layout = at - _END_64.size, _END_64
            size, address = layout.unpack_from(tail, at)
            if address + size == start + at:
                check_header_size(size)
                return tail[at - size : at] if size <= at else os.pread(descriptor, size, address), address
            if is_last:
                raise ValueError("its zip directory is misplaced")
        raise truncated(self._file, "the directory that ends a zip archive is missing")

    def member(self, name: bytes) -> Span:
        if (at := self.entries.get(name)) is None:
            raise ValueError(f"it lacks {name.decode(errors='replace')}")
        flags, method, checksum, packed_size, size, name_bytes, _, _, address = _ENTRY.unpack_from(self._directory, at)
        if _IN_ZIP64 in (size, packed_size, address):
            size, packed_size, address = self._widen([size, packed_size, address], at + _ENTRY_BYTES + name_bytes)
        if flags & _ENCRYPTED_FLAG or method not in (_STORED, _DEFLATED):
            raise FileError(
                "its zip archive is encrypted, or compressed with another method than deflate",
                "Unpack it and zip it again, or use the file that torch.save wrote.",
            )
        start = address + _LOCAL_HEADER.size
        is_in_head = start <= len(self._head)
        header = self._head[address:start] if is_in_head else os.pread(self._file.descriptor, start - address, address)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        start += name_bytes + extra_bytes
        if signature != b"PK\x03\x04" or start + packed_size > self._members_end:
            raise ValueError("a zip member is misplaced")
        packed = Span(self._file, start, packed_size, self._head[start : start + packed_size])
        if method == _STORED:
            return packed
        self._inflated_bytes += size
        check_expansion(self._inflated_bytes, self._file)
        return Span(DeferredStore(partial(_inflate, packed, size, checksum, self._file.path)), 0, size)

    def _widen(self, fields: list[int], at: int) -> list[int]:
        """The extra field with the tag 1 holds those of `fields` that need 64 bits."""
        while (header := unpack_from("<HH", self._directory, at))[0] != 1:
            at += 4 + header[1]
        wide = list(unpack_from(f"<{fields.count(_IN_ZIP64)}Q", self._directory, at + 4))
        return [wide.pop(0) if field == _IN_ZIP64 else field for field in fields]


def _inflate(packed: Span, size: int, checksum: int, path: str) -> Store:
    import zlib

    data, inflater = bytearray(), zlib.decompressobj(-zlib.MAX_WBITS)
    with report_damage(path):
        for start in range(0, packed.size, CHUNK_BYTES):
            data += inflater.decompress(packed.read(start, CHUNK_BYTES), size + 1 - len(data))
            if len(data) > size:
                break
        if len(data) != size or zlib.crc32(data) != checksum:
            raise ValueError("a compressed member fails its checksum")
    return MemoryStore(data)
