"""HDF5 files. The library finds the datasets, and decodes those whose bytes can't be taken as they are."""

import math
from functools import lru_cache, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5p, h5s, h5t

from fusecli.base import dtypes
from fusecli.base.dtypes import DType
from fusecli.base.errors import FileError
from fusecli.base.slicing import Box, cut, extent
from fusecli.files.hdf5_chunks import ChunkIndex, can_index, filters_of
from fusecli.files.libraries import FileStream, check_nesting, decoding, unsupported
from fusecli.files.numpy_reader import dtype_of
from fusecli.files.pieces import PIECE_BYTES, FileCache, single_piece
from fusecli.files.source import Source, check_expansion, check_tensor_count, truncated
from fusecli.files.stores import DeferredStore, OpenFile, Store
from fusecli.files.tensors import Tensor, TextTensor
from fusecli.files.tiles import TiledStore, tile_shape

# The library keeps several kB for each chunk that one call touches.
_CHUNKS_AT_ONCE = 1024
# It counts its cache of headers and chunk indexes by their size on disk, and takes ten times that and more.
_METADATA_CACHE_BYTES = 1 << 20
_MOST_METADATA_CACHE_BYTES = 128 << 20  # that it accepts
SMALL_BYTES = 64 << 10  # a dataset that it reads in less time than looking up the chunks would take


def read_hdf5(source: Source, file: OpenFile) -> None:
    with decoding(file.path):
        # Given a file object, the library takes no lock and looks up no path.
        root = source.enter_context(h5py.File(FileStream(file), "r"))
        datasets = _Datasets(source, file, root)
        datasets.add_group(h5g.open(root.id, b"/"), (), ())
        source.metadata = _scalar_attributes(root)


def _scalar_attributes(root: h5py.File) -> dict[str, str]:
    texts = {}
    for name in root.attrs:
        attribute = root.attrs.get_id(name)
        if attribute.shape == () and attribute.get_type().get_class() in (h5t.STRING, h5t.INTEGER, h5t.FLOAT):
            texts[_text(name)] = _text(root.attrs[name])
    return texts


def _text(value: object) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


@lru_cache(64)
def _element(encoded_type: bytes) -> tuple[np.dtype, DType, bool]:
    """A stored type as NumPy's and as ours, and whether its bytes are NumPy's already."""
    stored = h5t.decode(encoded_type)
    try:
        element = stored.dtype
    except (TypeError, ValueError):  # such as integers of three bytes, or times
        return np.dtype("V1"), unsupported("non-NumPy type"), False
    if h5py.check_string_dtype(element):
        return element, dtypes.TEXT, False
    if h5py.check_vlen_dtype(element) is not None:
        return element, unsupported("variable-length"), False
    dtype = dtype_of(element)
    return element, dtype, bool(dtype.storage) and stored == h5t.py_create(element, logical=True)


class _Datasets:
    def __init__(self, source: Source, file: OpenFile, root: h5py.File) -> None:
        self._source, self._file, self._root, self._cache = source, file, root, FileCache(file.path)
        source.callback(self._cache.close)
        self._has_userblock = root.userblock_size > 0
        self._groups: set[int] = set()
        self._repeated_links = self._expanded_bytes = self._metadata_cache_bytes = 0
        self._grow_metadata_cache(_METADATA_CACHE_BYTES)
        # A soft link uses up this allowance, so an external link on its way is never followed.
        self._one_link = h5p.create(h5p.LINK_ACCESS)
        self._one_link.set_nlinks(1)

    def _grow_metadata_cache(self, nbytes: int) -> None:
        self._metadata_cache_bytes = min(self._metadata_cache_bytes + nbytes, _MOST_METADATA_CACHE_BYTES)
        config = self._root.id.get_mdc_config()
        config.min_size = config.max_size = config.initial_size = self._metadata_cache_bytes
        config.set_initial_size = True
        self._root.id.set_mdc_config(config)

    def add_group(self, group: h5g.GroupID, path: tuple[bytes, ...], ancestors: tuple[int, ...]) -> None:
        info = h5o.get_info(group)
        if (address := info.addr) in ancestors:
            return
        check_nesting(len(path))
        links: list[tuple[bytes, int]] = []
        group.links.iterate(lambda name, link: links.append((name, link.type)), info=True)
        if address in self._groups:  # a few groups that each link twice to the next make billions of paths
            self._repeated_links += len(links)
            check_tensor_count(self._repeated_links)
        elif (names_bytes := info.meta_size.obj.heap_size) > _METADATA_CACHE_BYTES // 8:
            self._grow_metadata_cache(names_bytes)  # else each look-up would read all the group's names again
        self._groups.add(address)
        for name, link_type in links:
            member, member_path = self._follow(group, name, link_type), (*path, name)
            if isinstance(member, h5g.GroupID):
                self.add_group(member, member_path, (*ancestors, address))
            elif isinstance(member, h5d.DatasetID):
                self._source.add(_text(b".".join(member_path)), self._tensor(member, b"/".join(member_path)))
            elif member is None:
                self._source.add(_text(b".".join(member_path)), Tensor(unsupported("external or broken link"), ()))

    def _follow(self, group: h5g.GroupID, name: bytes, link_type: int) -> Any:
        if link_type == h5l.TYPE_HARD:
            return h5o.open(group, name)
        try:
            return h5o.open(group, name, self._one_link) if link_type == h5l.TYPE_SOFT else None
        except (KeyError, RuntimeError):
            return None

    def _tensor(self, dataset: h5d.DatasetID, path: bytes) -> Tensor:
        creation = dataset.get_create_plist()
        if (layout := creation.get_layout()) == h5d.VIRTUAL:  # even asking for its shape may open its sources
            shape = creation.get_virtual_vspace(0).shape if creation.get_virtual_count() else ()
            return Tensor(unsupported("virtual dataset"), shape)
        if (shape := dataset.shape) is None:
            return Tensor(dtypes.OBJECT, ())
        if creation.get_external_count():
            return Tensor(unsupported("external storage"), shape)
        element, dtype, is_plain = _element(dataset.get_type().encode())
        nbytes = math.prod(shape) * element.itemsize
        self._expanded_bytes += nbytes
        check_expansion(self._expanded_bytes, self._file)
        if layout == h5d.CHUNKED:  # a chunk may be larger than its dataset
            check_expansion(math.prod(creation.get_chunk()) * element.itemsize, self._file)
        if dtype == dtypes.TEXT:
            return (
                TextTensor(shape, partial(self._load_text, path)) if len(shape) <= 1 else Tensor(dtypes.OBJECT, shape)
            )
        if not dtype.storage or not nbytes:
            return Tensor(dtype, shape)
        if is_plain and layout == h5d.CONTIGUOUS and dataset.get_storage_size() == nbytes:
            if (address := dataset.get_offset()) + nbytes > self._file.status.st_size:
                raise truncated(self._file, f"{_text(path)} ends at {address + nbytes:,}")
            return Tensor(dtype, shape, self._file, address, big_endian=not element.isnative)
        if nbytes <= SMALL_BYTES or not shape:
            store: Store = single_piece(
                self._cache, partial(self._read_box, path, element, None, tuple(slice(0, n) for n in shape))
            )
        else:
            store = DeferredStore(partial(self._store, path, is_plain))
        return Tensor(dtype, shape, store, big_endian=not element.isnative)

    def _open(self, path: bytes) -> h5d.DatasetID:
        """A dataset is open only while it is used: each handle holds buffers, and there may be 100,000."""
        return h5d.open(self._root.id, path)

    def _store(self, path: bytes, is_plain: bool) -> Store:
        with decoding(self._file.path):
            dataset = h5py.Dataset(self._open(path))
            # Only some releases of the library count a userblock in the addresses of chunks.
            is_indexed = is_plain and not self._has_userblock and can_index(dataset)
            index = ChunkIndex(self._file, dataset) if is_indexed else None
            if index and (store := index.in_place()):
                return store
            shape, itemsize = dataset.shape, dataset.dtype.itemsize
            most_chunks = _CHUNKS_AT_ONCE if dataset.chunks else PIECE_BYTES
            tile = tile_shape(shape, dataset.chunks or [1] * len(shape), itemsize, most_chunks)
            return TiledStore(self._cache, shape, itemsize, tile, partial(self._read_box, path, dataset.dtype, index))

    def _read_box(self, path: bytes, element: np.dtype, index: ChunkIndex | None, box: Box) -> np.ndarray:
        if index and (values := index.read(box)) is not None:
            return values
        # Where a dataset's fill time is "never", the library leaves unwritten chunks as it finds them.
        dataset, values = self._open(path), np.zeros([extent(span) for span in box], element)
        try:
            if values.shape == dataset.shape:
                dataset.read(h5s.ALL, h5s.ALL, values)
            else:
                h5py.Dataset(dataset).read_direct(values, box)
        except OSError as error:
            if missing := [code for code in filters_of(dataset) if not h5py.h5z.filter_avail(code)]:
                raise FileError(
                    f"{_text(path)} is compressed with HDF5 filter {missing[0]}, whose plugin is missing",
                    "Set HDF5_PLUGIN_PATH to the plugins (the package hdf5plugin has most), or save it with gzip.",
                ) from error
            raise
        return values

    def _load_text(self, path: bytes) -> np.ndarray:
        with decoding(self._file.path):
            dataset = h5py.Dataset(self._open(path))
            rows_at_once = _CHUNKS_AT_ONCE * (dataset.chunks or (_CHUNKS_AT_ONCE,))[0]
            boxes = [(rows,) for rows in cut(len(dataset), rows_at_once)] if dataset.shape else [()]
            texts = [text for box in boxes for text in self._read_box(path, dataset.dtype, None, box).ravel().tolist()]
            check_expansion(len(texts) * max(map(len, texts), default=0), self._file)
            return np.array(texts, "S")
