"""Data that must be decoded to be read, in pieces that share one cache for the whole process.

When the cache is full, a piece that the readers have left behind is dropped, and any other is spilled to a temporary
file. A piece that had to be decoded again is never dropped, so none is decoded more than twice.
"""

import math
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fusecli.base.errors import FusecliError
from fusecli.base.slicing import cut, extent
from fusecli.files.libraries import decoding
from fusecli.files.scratch import ScratchFile
from fusecli.files.stores import Store
from fusecli.files.windows import Window, joined

if TYPE_CHECKING:
    from concurrent.futures import Executor

PIECE_BYTES = 1 << 20
CACHE_BYTES = 48 << 20
PAUSED_BYTES = 48 << 20  # for the buffers of decoders that have stopped halfway
DOUBTFUL_PIECES = 128  # of a file, that are spilled in case a slow thread still wants them
# Allocators keep for each thread the most that it ever had, so decoders as large as this run on a few threads only.
HEAVY_BYTES, _HEAVY_THREADS = 4 << 20, 4

Decoded = Generator[np.ndarray | Store, None, None]  # flat bytes, or the store where they already lie


class _Memory:
    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards this object, and the state of all pieces and decoders
        self.pieces: OrderedDict[Piece, np.ndarray] = OrderedDict()  # the next to go is first
        self.nbytes = 0
        self.paused: set[Decoder] = set()
        self.unpaused = threading.Semaphore(2)  # decoders without room to pause run to their end, two at a time

    def remove(self, piece: "Piece") -> np.ndarray:
        data = self.pieces.pop(piece)
        self.nbytes -= data.nbytes
        return data

    def make_room(self) -> None:
        while True:
            with self.changed:
                if len(self.pieces) <= 1:
                    return
                # A single pass has no use for what it has read, and shouldn't fill the cache with it.
                piece = next(iter(self.pieces))
                if self.nbytes <= (CACHE_BYTES // 4 if piece.is_used_up and piece.decoder.runs == 1 else CACHE_BYTES):
                    return
                data = self.remove(piece)
                if piece.drop_if_done():
                    continue
            piece.data = piece.decoder.cache.spill(data)


_memory = _Memory()


class _Spilled(Window):
    """Its room in the temporary file is used again once no thread reads it."""

    def __init__(self, scratch: ScratchFile, address: int, nbytes: int, free_addresses: list[int]) -> None:
        super().__init__(scratch, address, nbytes)
        self._free_addresses = free_addresses

    def __del__(self) -> None:
        self._free_addresses.append(self.address)


class FileCache:
    """One file's share of the cache, and its temporary file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.decoders: list[Decoder] = []
        self.doubtful: set[Piece] = set()  # spilled, though they may not be read again
        self._scratch: ScratchFile | None = None
        self._threads: Executor | None = None
        self._end = 0
        self._free_addresses: dict[int, list[int]] = defaultdict(list)  # by the size of the room

    def spill(self, data: np.ndarray) -> Store:
        room = 1 << (data.nbytes - 1).bit_length()  # what isn't written takes no space
        with _memory.changed:
            scratch = self._scratch = self._scratch or ScratchFile()
            if not (free := self._free_addresses[room]):
                free.append(self._end)
                self._end += room
            spilled = _Spilled(scratch, free.pop(), data.nbytes, free)
        scratch.write(spilled.address, data.data)
        return spilled

    def next_on_own_thread(self, run: Decoded) -> np.ndarray | Store:
        from concurrent.futures import ThreadPoolExecutor

        with _memory.changed:
            self._threads = self._threads or ThreadPoolExecutor(_HEAVY_THREADS)
        return self._threads.submit(next, run).result()

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown()
        for decoder in self.decoders:
            decoder.close()
        self.decoders, self._scratch = [], None


class Piece(Store):
    """Bytes that are decoded when they are first wanted."""

    def __init__(self, decoder: "Decoder", index: int) -> None:
        self.decoder, self.index = decoder, index
        self.data: np.ndarray | Store | None = None
        self.neighbours: Sequence[Piece | None] = ()  # the next piece along each axis; None past the end
        self._nbytes, self._read_bytes, self._furthest_read = math.inf, 0, 0

    @property
    def is_used_up(self) -> bool:
        return min(self._read_bytes, self._furthest_read) >= self._nbytes  # reads may come in any order, and overlap

    def drop_if_done(self) -> bool:
        doubtful = self.decoder.cache.doubtful
        if self.decoder.runs > 1:
            return False
        if not self.is_used_up:
            if not all(piece and piece._read_bytes for piece in (self, *self.neighbours)):
                return False
            # Reading has moved on. A slow thread may yet come for the rest, but once many such pieces lie
            # unclaimed, the readers evidently skip.
            if len(doubtful) < DOUBTFUL_PIECES:
                doubtful.add(self)
                return False
        doubtful.discard(self)
        self.data = None
        return True

    def fetch(self, start: int = 0, stop: int = 0) -> np.ndarray | Store:
        """The decoded data, of which the caller will read these bytes."""
        while True:
            with _memory.changed:
                while self.data is None and not (piece := self._next_to_decode()):
                    _memory.changed.wait()
                if (data := self.data) is not None:
                    self._note_read(start, stop)
                    return data
                assert piece
                piece.decoder.is_busy = True
            try:
                piece.decoder.advance(piece.index)
            except FusecliError:
                if piece is self:  # else its decoder keeps the error for whoever wants that piece
                    raise
            finally:
                with _memory.changed:
                    piece.decoder.is_busy = False
                    _memory.changed.notify_all()

    def _next_to_decode(self) -> "Piece | None":
        """This one; or, rather than wait for another thread to decode it, one of those that will be wanted next."""
        if not self.decoder.is_busy:
            return self
        following = self.decoder.following
        return following.first_undecoded() if following and _memory.nbytes <= CACHE_BYTES // 2 else None

    def _note_read(self, start: int, stop: int) -> None:
        self._read_bytes += stop - start
        self._furthest_read = max(self._furthest_read, stop)
        if self in _memory.pieces:
            _memory.pieces.move_to_end(self, last=not self.is_used_up)
        elif self.is_used_up:
            self.drop_if_done()

    def keep(self, data: np.ndarray | Store) -> None:
        with _memory.changed:
            if self.data is None:
                self.data = data
                if isinstance(data, np.ndarray):
                    self._nbytes, self._read_bytes, self._furthest_read = data.nbytes, 0, 0
                    _memory.pieces[self] = data
                    _memory.nbytes += data.nbytes
                _memory.changed.notify_all()
        _memory.make_room()

    def read(self, address: int, into: memoryview) -> None:
        data = self.fetch(address, address + len(into))
        if isinstance(data, Store):
            data.read(address, into)
        else:
            np.frombuffer(into, "u1")[:] = data[address : address + len(into)]

    def part(self, start: int, stop: int) -> np.ndarray:
        """These bytes, without a copy where they are in memory."""
        data = self.fetch(start, stop)
        return Window(data, start, stop - start).load() if isinstance(data, Store) else data[start:stop]


class Decoder:
    """Pieces that `decode` can only yield in order. Between two of them, it holds about `paused_bytes`."""

    def __init__(self, cache: FileCache, count: int, decode: Callable[[], Decoded], paused_bytes: int = 0) -> None:
        self.cache, self._decode, self._paused_bytes = cache, decode, paused_bytes
        self.pieces = [Piece(self, index) for index in range(count)]
        self.runs, self.is_busy = 0, False
        self.following: Decoder | None = None  # whose pieces are usually read after these
        self._run: Decoded | None = None
        self._next = 0
        self._error: FusecliError | None = None
        cache.decoders.append(self)

    def first_undecoded(self) -> Piece | None:
        """If it can be decoded now."""
        is_ready = not self.is_busy and not self._error and self.runs <= 1 and self._next < len(self.pieces)
        return self.pieces[self._next] if is_ready else None

    def advance(self, index: int) -> None:
        if self._error:
            raise self._error
        if self._run is None or index < self._next:
            self._run, self._next, self.runs = self._decode(), 0, self.runs + 1
        may_pause = self._reserve_pause()
        is_heavy = self._paused_bytes >= HEAVY_BYTES
        try:
            with decoding(self.cache.path), nullcontext() if may_pause else _memory.unpaused:
                for piece in self.pieces[self._next : index + 1 if may_pause else None]:
                    piece.keep(self.cache.next_on_own_thread(self._run) if is_heavy else next(self._run))
                    self._next += 1
        except BaseException as error:
            self._error = error if isinstance(error, FusecliError) else None
            self._stop()
            raise
        if self._next == len(self.pieces):
            self._stop()

    def _reserve_pause(self) -> bool:
        if not self._paused_bytes:
            return True
        with _memory.changed:
            if sum(decoder._paused_bytes for decoder in _memory.paused | {self}) <= PAUSED_BYTES:
                _memory.paused.add(self)
            return self in _memory.paused

    def _stop(self) -> None:
        self._run = None
        with _memory.changed:
            _memory.paused.discard(self)

    def finish(self) -> None:
        """Reach the end of a first run that has begun, where a checksum is compared."""
        if self._run and self.runs == 1:
            with decoding(self.cache.path):
                deque(self._run, maxlen=0)

    def close(self) -> None:
        self._stop()
        with _memory.changed:
            for piece in self.pieces:
                piece.data = None
                if piece in _memory.pieces:
                    _memory.remove(piece)


def link(pieces: Sequence[Piece], strides: Sequence[int] = (1,)) -> None:
    """Tell the pieces of one tensor their neighbours, which lie `strides` further on."""
    if len(pieces) > 1:
        for index, piece in enumerate(pieces):
            piece.neighbours = [pieces[index + stride] if index + stride < len(pieces) else None for stride in strides]


def single_piece(cache: FileCache, decode: Callable[[], np.ndarray]) -> Piece:
    return Decoder(cache, 1, partial(_as_only_piece, decode)).pieces[0]


def _as_only_piece(decode: Callable[[], np.ndarray]) -> Decoded:
    yield np.ascontiguousarray(decode()).reshape(-1).view("u1")


class Readable(Protocol):
    def read(self, nbytes: int, /) -> bytes: ...


def stream_store(
    cache: FileCache, nbytes: int, open_stream: Callable[[], AbstractContextManager[Readable]], paused_bytes: int
) -> tuple[Store, Decoder]:
    """The first `nbytes` of a stream that can't seek, such as a decompressor."""
    spans = cut(nbytes, PIECE_BYTES)

    def decode() -> Decoded:
        with open_stream() as stream:
            for span in spans:
                yield np.frombuffer(stream.read(extent(span)), "u1", extent(span))

    decoder = Decoder(cache, len(spans), decode, paused_bytes)
    link(decoder.pieces)
    return joined([*(span.start for span in spans), nbytes], decoder.pieces), decoder
