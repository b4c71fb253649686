"""Writing into a user's folder without replacing a file that we didn't write.

Each such folder has a hidden list of the files that we wrote there, by name and digest.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from feddg_bench.errors import InputError, first_few
from feddg_bench.system.files import file_digest, write_atomically
from feddg_bench.system.unlisted import looks_like_ours

LIST = ".feddg-bench-files"


def write_outputs(folder: Path, files: Mapping[str, bytes | BinaryIO]) -> None:
    """Write those of these files that have changed, or none if one would replace a user's."""
    present, listed = require_replaceable(folder, files), _listed(folder)
    digests = {name: _digest(content) for name, content in files.items()}
    lines = [_line(name, digest) for name, digest in digests.items()]
    folder.mkdir(parents=True, exist_ok=True)
    # First and by appending, so that neither a kill nor a second command leaves a file of ours unlisted.
    with (folder / LIST).open("ab", buffering=0) as file:
        file.write(b"".join(line + b"\n" for line in lines if line not in listed))
    for name, content in files.items():
        if present.get(name) != digests[name]:
            write_atomically(folder / name, content)


def require_replaceable(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Refuse names under which the folder has a file that we didn't write, or one that was edited since.

    Return the digests of the files that are there.
    """
    present = [name for name in names if (folder / name).exists()]
    digests = {name: file_digest(folder / name) for name in present if (folder / name).is_file()}
    listed = _listed(folder)
    listed_names = {line.rpartition(b" ")[0] for line in listed}

    def is_ours(name: str) -> bool:
        if name not in digests:
            return False
        line = _line(name, digests[name])
        return line in listed if line.rpartition(b" ")[0] in listed_names else looks_like_ours(folder / name)

    if foreign := [f"'{folder / name}'" for name in present if not is_ours(name)]:
        raise InputError(
            f"That would replace {first_few(foreign)}, which feddg-bench didn't write, or which was edited"
            " since. Nothing is written there. Move the file, or choose another folder."
        )
    return digests


def _digest(content: bytes | BinaryIO) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    content.seek(0)
    digest = hashlib.file_digest(content, "sha256")  # type: ignore[call-overload]
    content.seek(0)
    return digest.hexdigest()


def _line(name: str, digest: str) -> bytes:
    return f"{json.dumps(name)} {digest[:16]}".encode()


def _listed(folder: Path) -> set[bytes]:
    return set((folder / LIST).read_bytes().splitlines()) if (folder / LIST).is_file() else set()
