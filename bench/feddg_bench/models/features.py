"""The feature cache: what a frozen backbone gives for each image, computed once for all runs.

It is a folder of small chunks, each named after its images and closed by a checksum. Any number of
processes can fill it together, a kill loses only the unfinished chunks, and a damaged one is computed again.
The chunks are then joined into one file, which all workers of a machine map.
"""

import copy
import logging
import time
import warnings
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from feddg_bench.config.plugins import backbone_code
from feddg_bench.config.settings import Settings
from feddg_bench.data.augment import fixed_views
from feddg_bench.data.cache import require_space, stamp
from feddg_bench.data.cached import DataFiles, FeatureFiles
from feddg_bench.data.table import ImageTable, fits_on, upload
from feddg_bench.errors import RunError
from feddg_bench.hooks.cached import CachedImages
from feddg_bench.hooks.network import Normalize
from feddg_bench.hooks.tensors import digest, image_layout
from feddg_bench.models.backbones import normalization
from feddg_bench.models.build import frozen_backbone
from feddg_bench.models.replica import to_device
from feddg_bench.models.runner import fast_attention
from feddg_bench.system import streams
from feddg_bench.system.files import json_digest, refresh, write_atomically

log = logging.getLogger(__name__)

_VERSION = 1
_IMAGES_PER_CHUNK = 64
_SECONDS_BETWEEN_REPORTS = 15


class FeatureTable(ImageTable):
    """An image table that hands out features in place of pixels. `rows` has each image's row of those."""

    def __init__(self, files: DataFiles, features: Tensor, rows: Tensor, device: torch.device) -> None:
        super().__init__(files, torch.device("cpu"))
        self._features = features.to(device) if fits_on(device, features.nbytes) else features
        self._rows, self.device = rows, device

    @property
    def scan_size(self) -> int:
        return 4096

    def load(self, batches: Iterable[Tensor]) -> Iterator[Any]:
        plain, batches = self._features[0], list(batches)
        rows = upload(self._rows.take(torch.cat(batches)), plain.device)
        for own in rows.split_with_sizes(list(map(Tensor.numel, batches))):
            yield self._images(plain.index_select(0, own))

    def views(self, indices: Tensor, views: Tensor) -> Any:
        """Give each image in the fixed view of that number."""
        places = upload(torch.stack([views, self._rows[indices]]), self._features.device)
        return self._images(self._features[tuple(places)])

    def _images(self, features: Tensor) -> CachedImages:
        return CachedImages(
            features if features.device == self.device else upload(features, self.device), self.side
        )


def made_up_features(files: DataFiles, width: int, views: int, device: torch.device) -> FeatureTable:
    images = len(ImageTable(files, torch.device("cpu")).labels)
    # Overlapping windows of one row of noise, so that a large data set costs no memory.
    noise = torch.randn(images + width, generator=streams.generator("made-up features")).to(device)
    windows = noise.as_strided((1 + views, images, width), (0, 1, 1))
    return FeatureTable(files, windows, torch.arange(images), device)


class _Chunk(NamedTuple):
    view: int
    """0 is the image as it is."""
    indices: Tensor
    file: Path


@lru_cache(maxsize=8)  # A worker opens the same features for one short run after another.
def _list_chunks(folder: Path, data: DataFiles, views: int, augmentation: str) -> list[_Chunk]:
    """Cut each domain by its images' digests, so that no label and no other domain shapes a chunk."""
    table, chunks = ImageTable(data, torch.device("cpu")), []
    for domain in np.unique(table.columns["domain"]):
        own = table.select(domain)
        for indices in own[table.digests[own.numpy()].argsort(kind="stable")].split(_IMAGES_PER_CHUNK):
            images = table.digests[indices.numpy()].tobytes().decode()
            for view in range(1 + views):
                name = json_digest([images, view, augmentation if view else None])[:24]
                chunks.append(_Chunk(view, indices, folder / f"{name}.f32"))
    return sorted(chunks, key=lambda chunk: chunk.view)


class FeatureCache:
    """One backbone's features of one data set, in one precision and from one kind of device."""

    def __init__(
        self,
        files: FeatureFiles,
        data: DataFiles,
        settings: Settings,
        weights: Path | None,
        precision: str,
        device: torch.device,
    ) -> None:
        assert files.folder
        key = [_VERSION, settings.backbone, files.backbone_sha256, settings.image_size, precision]
        if code := backbone_code(settings.backbone):
            key.append(code)
        if device.type != "cpu":
            key.append(device.type)
        self.folder = files.folder / json_digest(key)[:24]
        self._files, self._data, self._settings, self._weights = files, data, settings, weights
        self._bf16, self._device = precision == "bf16", device
        self._images = ImageTable(data, torch.device("cpu"))
        self._chunks = _list_chunks(self.folder, data, settings.views, settings.augmentation)
        self._shape = 1 + settings.views, len(self._images.labels), files.width
        self._joined = self.folder / f"{json_digest([chunk.file.name for chunk in self._chunks])[:24]}.joined"

    def open(self) -> FeatureTable:
        """Map the features, after computing any that are absent or damaged."""
        self.fill(workers=1)
        # Read-only: a copy-on-write mapping counts against memory, so a large one would be refused.
        with warnings.catch_warnings(action="ignore"):
            features = torch.from_numpy(np.memmap(self._joined, np.float32, "r", shape=self._shape))
        order = torch.cat([chunk.indices for chunk in self._chunks if not chunk.view])
        return FeatureTable(self._data, features, order.argsort(), self._device)

    def fill(self, workers: int) -> None:
        """Compute what is absent or damaged. A chunk has one thread, so `workers` changes no feature."""
        if _is_sound(self._joined):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        require_space(self.folder, self.bytes_left(), "cache the features")
        self._compute_all(self._lacking(), workers)
        with FileLock(self._joined.with_suffix(".lock")):
            refresh(self.folder)
            if not _is_sound(self._joined):
                write_atomically(self._joined, _sealed(self._joined, map(self._content, self._chunks)))

    def images_left(self) -> int:
        return 0 if _is_sound(self._joined) else sum(len(chunk.indices) for chunk in self._lacking())

    def bytes_left(self) -> int:
        """The disk that the chunks which are still to come will take, with the joined file."""
        views, images, width = self._shape
        return 4 * width * (self.images_left() + views * images)

    def seconds_per_image(self) -> float:
        """Time the backbone on a few images."""
        sample = self._chunks[0].indices[: 4 if self._device.type == "cpu" else None]
        self._features_of(sample, 0)
        started = time.perf_counter()
        self._features_of(sample, 0)
        return (time.perf_counter() - started) / len(sample)

    def _lacking(self) -> list[_Chunk]:
        return [chunk for chunk in self._chunks if _read(chunk.file) is None]

    def _content(self, chunk: _Chunk) -> bytes:
        while (content := _read(chunk.file)) is None:
            self._compute(chunk, wait=True)
        return content

    def _compute_all(self, chunks: Sequence[_Chunk], workers: int) -> None:
        if not chunks:
            return
        if damaged := sum(chunk.file.exists() for chunk in chunks):
            log.warning(f"{damaged} file(s) of features in '{self.folder}' are damaged, and are made again.")
        total, done = sum(len(chunk.indices) for chunk in chunks), 0
        log.info(f"Computing the features of {total:,} images with {self._settings.backbone}, once.")
        _ = self._backbone  # Before the threads start, so that they share one.
        started = reported = time.monotonic()
        pool = ThreadPoolExecutor(workers)
        try:
            # First skip the chunks that other processes are computing, and then wait for those.
            for wait in (False, True):
                answers = zip(chunks, pool.map(partial(self._compute, wait=wait), chunks), strict=True)
                chunks = []
                for chunk, ready in answers:
                    if ready:
                        done += len(chunk.indices)
                    else:
                        chunks.append(chunk)
                    if done and time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
                        reported = time.monotonic()
                        left = timedelta(seconds=round((reported - started) * (total / done - 1)))
                        log.info(f"Features: {done:,} of {total:,} images, {left} left.")
        finally:
            pool.shutdown(cancel_futures=True)

    def _compute(self, chunk: _Chunk, wait: bool) -> bool:
        """Compute the chunk unless it is stored. Without `wait`, return False if it is locked."""
        try:
            with FileLock(chunk.file.with_suffix(".lock")).acquire(blocking=wait):
                refresh(self.folder)
                if _read(chunk.file) is None:
                    content = self._features_of(chunk.indices, chunk.view).numpy().tobytes()
                    write_atomically(chunk.file, _sealed(chunk.file, [content]))
        except Timeout:
            return False
        return True

    @torch.no_grad()
    def _features_of(self, indices: Tensor, view: int) -> Tensor:
        normalize, backbone = self._backbone
        (images,) = self._images.load([indices])
        if view:
            images = fixed_views(
                self._images, images, indices, [view] * len(indices), self._settings.augmentation
            )
        inputs = normalize(images.to(self._device)).contiguous(memory_format=image_layout(self._device))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16), fast_attention():
            feature_map = backbone.forward_features(inputs)
        return backbone.forward_head(feature_map.float()).cpu()

    @cached_property
    def _backbone(self) -> tuple[Normalize, Any]:
        backbone = copy.deepcopy(frozen_backbone(self._settings, self._weights)[0])
        if backbone_digest(backbone) != self._files.backbone_sha256:
            raise RunError(
                "The backbone's weights changed after this run was planned. Run the command again."
            )
        to_device(backbone, self._device)
        return Normalize(**normalization(self._settings, self._weights)).to(self._device), backbone


def backbone_digest(backbone: torch.nn.Module) -> str:
    """Hash a backbone's tensors under the names that they have in a `Network`."""
    return digest(backbone.state_dict(prefix="backbone."))


def _sealed(file: Path, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the pieces, and the CRC-32 of them and the file's name, so that no file can pass for another."""
    checksum = zlib.crc32(f"{file.parent.name}/{file.name}".encode())
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield checksum.to_bytes(4)


def _read(file: Path) -> bytes | None:
    """Return a chunk's features, unless it is absent or damaged."""
    try:
        stored = file.read_bytes()
    except FileNotFoundError:
        return None
    content, checksum = _sealed(file, [stored[:-4]])
    return content if checksum == stored[-4:] else None


def _is_sound(joined: Path) -> bool:
    return joined.exists() and _has_its_checksum(joined, *stamp(str(joined)))


@lru_cache  # By the file's times too, so that a worker reads it through only once while it is unchanged.
def _has_its_checksum(file: Path, size: int, *times: int) -> bool:
    with file.open("rb") as opened:
        pieces = iter(lambda: opened.read(max(0, min(2**20, size - 4 - opened.tell()))), b"")
        (checksum,) = deque(_sealed(file, pieces), maxlen=1)
        return opened.read() == checksum
