"""The feature cache: what a frozen backbone gives for each image, computed once for all runs.

It is a folder of small chunks, each named after its images and closed by a checksum. Any number of
processes can fill it together, a kill loses only the unfinished chunks, and a damaged one is computed again.
"""

import copy
import logging
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from feddg_bench.config.plugins import backbone_code
from feddg_bench.config.settings import Settings
from feddg_bench.data.augment import fixed_views
from feddg_bench.data.cached import DataFiles, FeatureFiles
from feddg_bench.data.table import ImageTable, upload
from feddg_bench.errors import RunError
from feddg_bench.hooks.cached import CachedImages
from feddg_bench.hooks.network import Normalize
from feddg_bench.hooks.tensors import digest, image_layout
from feddg_bench.models.backbones import normalization
from feddg_bench.models.build import frozen_backbone
from feddg_bench.models.replica import to_device
from feddg_bench.system import streams
from feddg_bench.system.files import json_digest, refresh, write_atomically

log = logging.getLogger(__name__)

_VERSION = 1
_IMAGES_PER_CHUNK = 64
_SECONDS_BETWEEN_REPORTS = 15


class FeatureTable(ImageTable):
    """An image table that hands out features in place of pixels."""

    def __init__(self, files: DataFiles, features: Tensor) -> None:
        super().__init__(files, torch.device("cpu"))
        self._features, self.device = features, features.device

    @property
    def scan_size(self) -> int:
        return 4096

    def load(self, batches: Iterable[Tensor]) -> Iterator[Any]:
        plain = self._features[0]
        return (CachedImages(plain.index_select(0, upload(each, self.device)), self.side) for each in batches)

    def views(self, indices: Tensor, views: Tensor) -> Any:
        """Give each image in the fixed view of that number."""
        return CachedImages(
            self._features[tuple(upload(torch.stack([views, indices]), self.device))], self.side
        )


def made_up_features(files: DataFiles, width: int, views: int, device: torch.device) -> FeatureTable:
    images = len(ImageTable(files, torch.device("cpu")).labels)
    # Overlapping windows of one row of noise, so that a large data set costs no memory.
    noise = torch.randn(images + width, generator=streams.generator("made-up features")).to(device)
    return FeatureTable(files, noise.as_strided((1 + views, images, width), (0, 1, 1)))


class _Chunk(NamedTuple):
    view: int
    """0 is the image as it is."""
    indices: Tensor
    file: Path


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
        self._chunks = list(self._list_chunks())

    def open(self) -> FeatureTable:
        """Read the features, after computing any that are absent or damaged."""
        features = torch.empty(1 + self._settings.views, len(self._images.labels), self._files.width)
        unread = self._chunks
        while unread:
            lacking = []
            for chunk in unread:
                if (values := self._read(chunk)) is None:
                    lacking.append(chunk)
                else:
                    features[chunk.view, chunk.indices] = values
            self._compute_all(lacking, workers=1)
            unread = lacking
        return FeatureTable(self._data, features.to(self._device))

    def fill(self, workers: int) -> None:
        """Compute what is absent or damaged. A chunk has one thread, so `workers` changes no feature."""
        self._compute_all(self._lacking(), workers)

    def images_left(self) -> int:
        return sum(len(chunk.indices) for chunk in self._lacking())

    def seconds_per_image(self) -> float:
        """Time the backbone on a few images."""
        sample = self._chunks[0].indices[: 4 if self._device.type == "cpu" else None]
        self._features_of(sample, 0)
        started = time.perf_counter()
        self._features_of(sample, 0)
        return (time.perf_counter() - started) / len(sample)

    def _lacking(self) -> list[_Chunk]:
        return [chunk for chunk in self._chunks if self._read(chunk) is None]

    def _list_chunks(self) -> Iterator[_Chunk]:
        """Cut each domain by its images' digests, so that no label and no other domain shapes a chunk."""
        digests, settings = self._images.digests, self._settings
        for domain in np.unique(self._images.columns["domain"]):
            own = self._images.select(domain)
            for indices in own[digests[own.numpy()].argsort(kind="stable")].split(_IMAGES_PER_CHUNK):
                images = digests[indices.numpy()].tobytes().decode()
                for view in range(1 + settings.views):
                    name = json_digest([images, view, settings.augmentation if view else None])[:24]
                    yield _Chunk(view, indices, self.folder / f"{name}.f32")

    def _read(self, chunk: _Chunk) -> Tensor | None:
        try:
            content = chunk.file.read_bytes()
        except FileNotFoundError:
            return None
        if content[-4:] != _checksum(chunk, content[:-4]):
            return None
        return torch.frombuffer(bytearray(content[:-4]), dtype=torch.float32).view(len(chunk.indices), -1)

    def _compute_all(self, chunks: Sequence[_Chunk], workers: int) -> None:
        if not chunks:
            return
        if damaged := sum(chunk.file.exists() for chunk in chunks):
            log.warning(f"{damaged} file(s) of features in '{self.folder}' are damaged, and are made again.")
        total, done = sum(len(chunk.indices) for chunk in chunks), 0
        log.info(f"Computing the features of {total:,} images with {self._settings.backbone}, once.")
        self.folder.mkdir(parents=True, exist_ok=True)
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
                if self._read(chunk) is None:
                    content = self._features_of(chunk.indices, chunk.view).numpy().tobytes()
                    write_atomically(chunk.file, content + _checksum(chunk, content))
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
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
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


def _checksum(chunk: _Chunk, content: bytes) -> bytes:
    """The CRC-32 of the content and the file's name, so that one chunk can't pass for another."""
    return zlib.crc32(content, zlib.crc32(f"{chunk.file.parent.name}/{chunk.file.name}".encode())).to_bytes(4)
