"""Fetching a named set. Work happens in a hidden folder, and the set appears whole or not at all."""

import errno
import hashlib
import logging
import shutil
import time
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers

from feddg_bench.data.cache import require_space, writing_to
from feddg_bench.data.catalog import KNOWN, KnownSet
from feddg_bench.data.images import has_image_extension
from feddg_bench.data.names import folded, is_litter, key
from feddg_bench.data.readers.folders import read_tree
from feddg_bench.data.readers.lists import apply_official_lists
from feddg_bench.data.readers.locate import locate
from feddg_bench.data.readers.parquet import read_rows
from feddg_bench.data.remotes import REMOTES, InArchive, OnHub
from feddg_bench.data.sources import data_folder
from feddg_bench.errors import InputError, RunError, unknown
from feddg_bench.system.files import file_digest, json_digest

log = logging.getLogger(__name__)

_PAUSES = (1, 4, 15)  # Seconds. The library itself waits out a 429.


def download_set(name: str, data: Path | None) -> str:
    """Fetch a named set into the data folder, and return a sentence that says where it is."""
    if key(name) in KNOWN.keys() - REMOTES.keys():
        raise InputError(
            f"We know no verified source of {KNOWN[key(name)].title}. Get a copy, and point --data at it."
        )
    if key(name) not in REMOTES:
        raise unknown("data set to download:", name, REMOTES)
    known, remote, folder = KNOWN[key(name)], REMOTES[key(name)], data_folder(data)
    log.info(f"{known.title}\nTerms: {remote.terms}\nPlease cite: {remote.citation}")
    staging = folder / f".download-{known.name}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with writing_to(staging), FileLock(f"{staging}.lock"):
            if present := locate(known, folder):
                return f"{known.title} is already in {present}."
            if (folder / known.title).exists():
                raise InputError(
                    f"'{folder / known.title}' exists but is not {known.title}. Move it, or choose another"
                    " --data."
                )
            held = sum(file.stat().st_size for file in staging.glob("data/*"))
            require_space(folder, int(2.3 * remote.size) - held, f"fetch and unpack {known.title}")
            tree = staging / "tree" / known.title
            shutil.rmtree(tree, ignore_errors=True)
            if isinstance(remote, OnHub):
                _assemble_from_hub(known, remote, staging, tree)
            else:
                _assemble_from_archive(remote, staging / "archive.zip", tree)
            tree.rename(folder / known.title)
            shutil.rmtree(staging)
    except PermissionError as error:
        raise InputError(
            f"Can't write to '{folder}': {error.strerror}. Choose another folder with --data."
        ) from error
    except RunError as error:
        raise RunError(
            f"{error} Repeat the command to try again. Or use a local copy of {known.title}, in folders "
            f"<domain>/<class>/<image>: bench run --dataset {known.name} --data FOLDER"
        ) from error
    return f"{known.title} is in {folder / known.title}."


def _assemble_from_archive(remote: InArchive, file: Path, tree: Path) -> None:
    """Fetch the zip, and write its images only once they are known to be the pinned ones."""
    _fetch(remote.url, file, None, headers={})
    try:
        images = _images_in(file, remote)
    except (zipfile.BadZipFile, zlib.error):
        images = {}
    file.unlink()
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in images.items()}
    if json_digest(checksums) != remote.images_sha256:
        raise RunError(f"What {remote.url} sent doesn't match the images' pinned checksum, and was deleted.")
    for name, content in images.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(content)


def _images_in(file: Path, remote: InArchive) -> dict[str, bytes]:
    """Read the images of the set's folder, by their paths in it, if they have the pinned size."""
    with zipfile.ZipFile(file) as archive:
        members = {
            name: member
            for member in archive.infolist()
            if has_image_extension(name := member.filename.partition(f"/{remote.folder}/")[2])
        }
        if sum(member.file_size for member in members.values()) != remote.size:
            return {}
        return {name: archive.read(member) for name, member in members.items()}


def _assemble_from_hub(known: KnownSet, remote: OnHub, staging: Path, tree: Path) -> None:
    """Fetch the Parquet files and the lists into `staging`, and unpack them."""

    def on_hub(name: str) -> str:
        return hf_hub_url(remote.repository, name, repo_type="dataset", revision=remote.revision)

    _fetch_lists(remote, staging / "splits")  # First, as they are small and come from another host.
    for name, checksum in remote.files.items():
        _fetch(on_hub(name), staging / name, checksum, build_hf_headers())
    if next(read_rows(staging / next(iter(remote.files)))).label.isdigit():
        (staging / "README.md").unlink(missing_ok=True)
        _fetch(on_hub("README.md"), staging / "README.md", None, build_hf_headers())  # It names the classes.

    _unpack(known, [staging / name for name in remote.files], tree)
    if remote.lists:
        (tree / "splits").mkdir()
        for name in remote.lists:
            shutil.copy(staging / "splits" / name, tree / "splits")
        listing = read_tree(tree, known)
        apply_official_lists(listing, known)
        if absent := [item for item in listing.items if not item.path]:
            raise RunError(
                f"The official lists name {len(absent)} image(s) that the download lacks, such as"
                f" {absent[0]}."
            )


def _fetch_lists(remote: OnHub, folder: Path) -> None:
    try:
        for name, checksum in remote.lists.items():
            _fetch(f"{remote.lists_url}/{name}", folder / name, checksum, headers={})
    except RunError as error:
        raise RunError(
            f"{error} If that host is blocked here, save these {len(remote.lists)} files from that folder on"
            f" another machine, and put them into '{folder}': {', '.join(remote.lists)}."
        ) from error


def _fetch(url: str, path: Path, checksum: str | None, headers: dict[str, str]) -> None:
    """Download and verify one file. Unlike hf_hub_download, this goes on after an interruption."""
    if path.exists() and file_digest(path) == checksum:
        return
    partial = path.with_name(f"{path.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    if not (partial.exists() and file_digest(partial) == checksum):
        _append(url, partial, headers)
    if checksum and file_digest(partial) != checksum:
        partial.unlink()
        raise RunError(f"What {url} sent doesn't match the file's pinned checksum, and was deleted.")
    partial.replace(path)


def _append(url: str, partial: Path, headers: dict[str, str]) -> None:
    """Fetch the rest of a file. A server's passing error is tried again."""
    for pause in (*_PAUSES, None):
        try:
            with partial.open("ab") as file:
                http_get(url, file, resume_size=file.tell(), headers=headers, displayed_filename=partial.stem)
            return
        # The HTTP library, and so its errors, change with huggingface_hub's version.
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            status = getattr(getattr(error, "response", None), "status_code", None)
            if pause and status in (500, 502, 503, 504):
                log.warning(f"{url} answered with status {status}. Trying again in {pause} s.")
                time.sleep(pause)
                continue
            if status == 416:  # What we kept is longer than the real file.
                partial.unlink()
            cause = f"status {status}" if status else f"{type(error).__name__}: {error}"
            advice = " Set HF_TOKEN, which raises Hugging Face's limit." if status == 429 and headers else ""
            raise RunError(f"Fetching {url} failed ({cause}).{advice}") from error


def _unpack(known: KnownSet, files: list[Path], tree: Path) -> None:
    """Write the Parquet files' images as `<domain>/<class>/<image>`."""
    taken = set()
    for shard, file in enumerate(files):
        for row in read_rows(file):
            domain = known.domain(row.domain)
            if not domain or row.label.isdigit() or is_litter(row.label) or Path(row.label).name != row.label:
                raise RunError(
                    f"{file.name}, row {row.number}: '{row.domain}/{row.label}' is not a class of"
                    f" {known.title}."
                )
            path = tree / domain.name / row.label / row.name
            if is_litter(row.name) or not has_image_extension(row.name) or folded(str(path)) in taken:
                path = tree / domain.name / row.label / f"row-{shard}-{row.number}.jpg"
            taken.add(folded(str(path)))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(row.content)
