"""A prepared data set as a worker reads it."""

import contextlib
import logging
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feddg_bench.data.cache import read_verified
from feddg_bench.data.cached import DataFiles
from feddg_bench.data.images import decode
from feddg_bench.system import streams

log = logging.getLogger(__name__)

_SHARE_OF_FREE_GPU_MEMORY = 0.2
_BATCHES_AHEAD = 4
_IMAGES_PER_UPLOAD = 256


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for the GPU's queue."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def fits_on(device: torch.device, size: int) -> bool:
    """Tell whether data of so many bytes should stay on a GPU, where several workers may each have a copy."""
    return device.type == "cuda" and size < _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]


class ImageTable:
    """Images by their index in the data set.

    Each cached image is compared with its checksum as it is read, and a damaged one comes from its own file.
    """

    def __init__(self, files: DataFiles, device: torch.device) -> None:
        with np.load(files.table) as stored:
            self.columns = {name: stored[name] for name in stored if name not in ("path", "digest")}
        self.labels = torch.from_numpy(self.columns["label"])
        self.classes = int(self.labels.max()) + 1
        self.shapes = torch.from_numpy(self.columns["shape"])
        self.client_names: list[str] | None = (
            self.columns["client_name"].tolist() if "client_name" in self.columns else None
        )
        """If the data names its clients: the names that the column `client` numbers."""
        self._left_out = np.zeros(len(self.labels), bool)
        self._selections: dict[tuple[int, str | None], Tensor] = {}
        self.device, self.side = device, files.side
        self._files, self._damage_reported = files, False
        self._mapped = self._map_cache()
        self._on_device: Tensor | None = None
        if self._mapped is not None and fits_on(device, len(self.labels) * self._mapped[0].nbytes):
            self.keep_on(device)

    def keep_on(self, device: torch.device) -> None:
        """Upload all images, so that a batch costs only the upload of its indices."""
        self.device = device
        self._on_device = self._upload_all()

    @property
    def scan_size(self) -> int:
        """The images to score at a time. On a CPU, more pixels than this cost memory and gain no speed."""
        return max(8, min(256, (2**20 if self.device.type == "cpu" else 2**23) // self.side**2))

    @property
    def digests(self) -> np.ndarray:
        """The SHA-256 of each image's file."""
        return self._paths_and_digests[1]

    def select(self, domain: int, split: str | None = None) -> Tensor:
        """Return the indices of a domain's images, or of those in one of its splits."""
        if (domain, split) not in self._selections:
            chosen = np.flatnonzero((self.columns["domain"] == domain) & ~self._left_out)
            if split:
                chosen = chosen[self.columns["split"][chosen] == split.encode()]
            self._selections[domain, split] = torch.from_numpy(chosen)
        return self._selections[domain, split]

    def leave_out(self, images: np.ndarray) -> None:
        """Make `select` pass over the images that this mask marks, and over no others."""
        self._left_out = images
        self._selections.clear()

    def shuffle_split(self, seed: int) -> None:
        """Shuffle which of each domain's images are in which split. The splits keep their sizes."""
        splits = self.columns["split"]
        for domain in np.unique(self.columns["domain"]).tolist():
            own = self.select(domain).numpy()
            order = torch.randperm(len(own), generator=streams.generator(seed, "split", domain))
            splits[own] = np.sort(splits[own])[order.numpy()]
        self._selections.clear()

    def load(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield float images in [0, 1] for each batch of indices."""
        is_at_hand = self._on_device is not None or (self._mapped is not None and self.device.type == "cpu")
        loaded = map(self._read, batches) if is_at_hand else self._prefetch(batches)
        for pixels in loaded:
            on_device = pixels.to(self.device, non_blocking=self.device.type == "cuda" and pixels.is_pinned())
            yield on_device.permute(0, 3, 1, 2).contiguous().float().div_(255)

    def _map_cache(self) -> np.ndarray | None:
        if not self._files.pixels:
            return None
        shape = (int(self.columns["row"].max()) + 1, self.side, self.side, 3)
        try:
            # Read-only: a copy-on-write mapping counts against memory, so a large one would be refused.
            return np.asarray(np.memmap(self._files.pixels, np.uint8, "r", shape=shape))
        except (OSError, ValueError) as error:
            log.warning(f"Can't open '{self._files.pixels}' ({error}). Images are read from their own files.")
            return None

    def _upload_all(self) -> Tensor:
        images = torch.empty(len(self.labels), self.side, self.side, 3, dtype=torch.uint8, device=self.device)
        for start in range(0, len(images), _IMAGES_PER_UPLOAD):
            stop = min(start + _IMAGES_PER_UPLOAD, len(images))
            images[start:stop] = torch.from_numpy(self._read_on_host(np.arange(start, stop)))
        return images

    def _read(self, indices: Tensor) -> Tensor:
        if self._on_device is not None:
            return self._on_device[upload(indices, self.device)]
        pixels = torch.from_numpy(self._read_on_host(indices.numpy()))
        return pixels.pin_memory() if self.device.type == "cuda" else pixels

    def _read_on_host(self, indices: np.ndarray) -> np.ndarray:
        if self._mapped is None:
            return np.stack([self._decode(index) for index in indices])
        pixels = self._mapped[self.columns["row"][indices]]
        for place, checksum in enumerate(self.columns["checksum"][indices].tolist()):
            if zlib.crc32(pixels[place]) != checksum:
                self._report_damage()
                pixels[place] = self._decode(indices[place])
        return pixels

    def _report_damage(self) -> None:
        if self._files.pixels and not self._damage_reported:
            self._damage_reported = True
            log.warning(
                f"Some images in '{self._files.pixels}' are damaged, and are read from their own files."
            )
            with contextlib.suppress(OSError):
                os.utime(self._files.pixels)  # The next command then checks the file, and makes it again.

    @cached_property
    def _paths_and_digests(self) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self._files.table) as stored:
            return stored["path"], stored["digest"]

    def _decode(self, index: int) -> np.ndarray:
        path, digest = (column[index].decode(errors="surrogateescape") for column in self._paths_and_digests)
        return decode(read_verified(path, digest), self.side, self._files.cropped)[0]

    def _prefetch(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pending: deque[Future[Tensor]] = deque()
            for indices in batches:
                pending.append(pool.submit(self._read, indices))
                if len(pending) > _BATCHES_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
