"""Writing into a user's folder without replacing a file that we didn't write.

Each such folder has a hidden list of the files that we wrote there, by name and digest.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from feddg_bench.errors import InputError, first_few
from feddg_bench.system.files import file_digest, write_atomically
from feddg_bench.system.unlisted import is_from_an_earlier_release

LIST = ".feddg-bench-files"


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write all of these files, or none if one would replace a user's."""
    require_replaceable(folder, files)
    lines = [_line(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    listed = _listed(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # First and by appending, so that neither a kill nor a second command leaves a file of ours unlisted.
    with (folder / LIST).open("ab", buffering=0) as file:
        file.write(b"".join(line + b"\n" for line in lines if line not in listed))
    for name, content in files.items():
        write_atomically(folder / name, content)


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse names under which the folder has a file that we didn't write, or one that was edited since."""
    present = [folder / name for name in names if (folder / name).exists()]
    digests = {file: file_digest(file) for file in present if file.is_file()}
    listed = _listed(folder)
    listed_names = {line.rpartition(b" ")[0] for line in listed}

    def is_ours(file: Path) -> bool:
        if file not in digests:
            return False
        line = _line(file.name, digests[file])
        return (
            line in listed if line.rpartition(b" ")[0] in listed_names else is_from_an_earlier_release(file)
        )

    if foreign := [f"'{file}'" for file in present if not is_ours(file)]:
        raise InputError(
            f"That would replace {first_few(foreign)}, which feddg-bench didn't write, or which was edited"
            " since. Nothing is written there. Move the file, or choose another folder."
        )


def _line(name: str, digest: str) -> bytes:
    return f"{json.dumps(name)} {digest[:16]}".encode()


def _listed(folder: Path) -> set[bytes]:
    return set((folder / LIST).read_bytes().splitlines()) if (folder / LIST).is_file() else set()
