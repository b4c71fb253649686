"""Keeping local paths, which may name an anonymous author, out of what is made to be shared."""

import os
import re
import shlex
from pathlib import Path

_PATH_IN_A_FLAG = re.compile(r"(?P<setting>[\w.-]+=(clip:)?)?(?P<path>(/|\.\./).*)", re.DOTALL)
_FOLDERS = re.compile(r"""(?<![\w.:/)\]])(\.\.)?/(?! )(([^/\n'",:]|[',:](?=\w))+/)+""")


def shareable_command(command: str) -> str:
    """Write each path relative to the current folder, or as PATH/TO/NAME if it lies elsewhere."""
    return shlex.join(map(_shareable_word, shlex.split(command)))


def _shareable_word(word: str) -> str:
    if not (match := _PATH_IN_A_FLAG.fullmatch(word)):
        return word
    path, here = Path(os.path.normpath(Path.cwd() / match["path"])), Path.cwd()
    # From above the home folder, a relative path would hold the user's name too.
    is_near = path.is_relative_to(here) and here not in Path.home().parents
    return f"{match['setting'] or ''}{path.relative_to(here) if is_near else f'PATH/TO/{path.name}'}"


def without_folders(message: str) -> str:
    """Leave only the file's name of each absolute path in a message."""
    return _FOLDERS.sub("", message)
