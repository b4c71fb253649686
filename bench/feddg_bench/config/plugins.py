"""Importing users' code, and noticing when it has changed."""

import ast
import contextlib
import math
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import psutil

from feddg_bench.config.imports import is_installed, loaded_modules, on_load, parsed, with_imports
from feddg_bench.config.shipped import built_in_files, edited_files
from feddg_bench.errors import InputError, missing
from feddg_bench.system.files import file_digest, json_digest

OUR_PACKAGES = ("feddg_bench", "feddg_methods")
_MODULE_PREFIX = "feddg_plugin_"
_CLOCK_SLACK_SECONDS = 60

backbones: dict[str, Any] = {}
"""The latest registry's classes of `Backbone`. As with timm's, a setting's text alone has to find them."""
_sources: dict[str, set[Path]] = {}
"""The files behind each module of a user, as they were when it was imported. `_digests` hashes them."""
_digests: dict[str, str] = {}
_seen_only_loading: set[Path] = set()
"""Files that no line names. Each import of a plugin loads them again, so that it is seen to."""
_added_folders: list[str] = []
"""The plugins' folders that we have put on `sys.path`, the latest first."""


def import_file(path: Path) -> types.ModuleType:
    """Run a plugin file afresh, and note the code behind it. It can import the modules beside it."""
    if not path.is_file():
        raise missing("plugin file", path)
    path = path.resolve()
    name = _MODULE_PREFIX + json_digest(str(path))[:12]
    try:
        beside = _with_neighbours(path, path.parent, set())
        _prefer_neighbours(path.parent, beside)
        known = beside | _sources.get(name, set())
        while True:
            _forget(_seen_only_loading | (known if any(map(_may_be_stale, known)) else beside))
            loaded = _run(path, name)
            named = with_imports(beside)
            sources = named | with_imports(loaded - named)
            _seen_only_loading.update(sources - named)
            # Only its run shows where a plugin's modules lie, and it may have got an old copy of one.
            if not any(map(_may_be_stale, sources - known - built_in_files().keys())):
                break
            known |= sources
    except (Exception, SystemExit) as error:
        raise InputError(f"The plugin {path} failed to import. {describe(error, path.parent)}") from error
    _note(name, sources)
    return sys.modules[name]


def files_behind(plugin: Path) -> set[Path]:
    """The user's files that a plugin consists of, once it has been imported."""
    return _sources[_MODULE_PREFIX + json_digest(str(plugin.resolve()))[:12]] - built_in_files().keys()


def require_distinct_neighbours(plugins: Iterable[Path]) -> None:
    """Refuse plugins that import different modules under one name, since Python keeps only one of them."""
    seen: dict[Path, Path] = {}
    for plugin in filter(Path.is_file, map(Path.resolve, plugins)):
        for file in sorted(_with_neighbours(plugin, plugin.parent, set()) - {plugin}):
            other = seen.setdefault(file.relative_to(plugin.parent), file)
            if other.read_bytes() != file.read_bytes():
                raise InputError(f"The plugins import both '{other}' and '{file}' by one name. Rename one.")


def _prefer_neighbours(folder: Path, beside: set[Path]) -> None:
    """Make the names of the modules beside a plugin mean those, and not an earlier plugin's."""
    if str(folder) in _added_folders or str(folder) not in sys.path:
        _added_folders[:] = dict.fromkeys([str(folder), *_added_folders])
        sys.path[:] = [each for each in sys.path if each not in _added_folders] + _added_folders
    names = {file.relative_to(folder).parts[0].removesuffix(".py") for file in beside}
    for name in loaded_modules(set().union(*_sources.values()) - beside):
        if name.partition(".")[0] in names:
            del sys.modules[name]
            _digests.pop(name, None)


def _run(path: Path, name: str) -> set[Path]:
    """Run a file as a module, and return the user's files that this loads."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, loaded = str(path), set[Path]()
    with on_load(loaded.add):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return loaded


@contextlib.contextmanager
def only_noted_code() -> Iterator[None]:
    """Refuse a file that a plugin loads within this block, unless ids cover it."""

    def check(file: Path) -> None:
        if not any(file in files for files in _sources.values()):
            raise InputError(
                f"A plugin loads '{file}' under a name that it works out while it runs, so a run's id can't"
                " cover that file. Load it at the top of the plugin."
            )

    with on_load(check) if _sources else contextlib.nullcontext():
        yield


def describe(error: BaseException, folder: Path | None = None) -> str:
    """An error, with the file and line of the last frame that is neither ours nor a library's."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    own = (
        own or [frame for frame in frames if folder and Path(frame.filename).is_relative_to(folder)] or frames
    )
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return f"{place}{type(error).__name__}: {error}"


def code_digest(part: type) -> str | None:
    """A digest of the user's code behind a part. None if it is built in and as it was shipped."""
    modules = {base.__module__ for base in part.__mro__} - {"builtins", "abc", "typing"}
    ours = {name for name in modules if name.partition(".")[0] in OUR_PACKAGES}
    digests = {_module_digest(name) for name in modules - ours}
    digests.update(*map(_edits_behind, ours))
    return json_digest(sorted(digests))[:16] if digests else None


@cache
def _edits_behind(module: str) -> list[str]:
    """The digests of the edited files among a built-in module and what it imports."""
    edited = edited_files()
    files = with_imports([Path(str(sys.modules[module].__file__)).resolve()]) if edited else set()
    return [digest for file, digest in edited.items() if file in files]


def backbone_code(backbone: str) -> str | None:
    """A digest of the code behind a user's network: a `Backbone`, or one registered with timm."""
    if own := backbones.get(backbone.partition(":")[0]):
        return json_digest([code_digest(own), own.version])[:16]
    timm, architecture = sys.modules.get("timm"), backbone.partition(".")[0]
    if not (timm and timm.is_model(architecture)):
        return None
    builder = timm.models.model_entrypoint(architecture)
    name, file = builder.__module__, Path(builder.__code__.co_filename).resolve()
    if name.startswith("timm.") or (name not in _digests and is_installed(file)):
        return None
    if not file.is_file():
        raise InputError(f"The network {architecture} is in no file. Register it in a plugin's file.")
    return _module_digest(name)[:16]


def _module_digest(name: str) -> str:
    """Hash a module with its whole package and all that this imports."""
    if name not in _digests:
        package = import_module(name.partition(".")[0])
        folders = getattr(package, "__path__", None)
        files = [f for each in folders for f in Path(each).rglob("*.py")] if folders else [package.__file__]
        _note(name, with_imports(Path(str(file)).resolve() for file in files))
    return _digests[name]


def _note(module: str, files: set[Path]) -> None:
    # Parsed code, so that comments and line ends don't cost a retraining.
    own = files - built_in_files().keys()
    texts = [ast.unparse(tree) if (tree := parsed(file)) else file_digest(file) for file in own]
    texts += [digest for file, digest in edited_files().items() if file in files]
    _sources[module], _digests[module] = own, json_digest(sorted(texts))


def _with_neighbours(path: Path, folder: Path, found: set[Path]) -> set[Path]:
    """A file, and the modules and packages of `folder` that it imports, directly or not."""
    found.add(path)
    for node in ast.walk(tree) if (tree := parsed(path)) else []:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for top in {name.partition(".")[0] for name in names} - set(OUR_PACKAGES):
            for file in [folder / f"{top}.py", *(folder / top).rglob("*.py")]:
                if file.is_file() and file not in found:
                    _with_neighbours(file, folder, found)
    return found


def _may_be_stale(file: Path) -> bool:
    """Tell whether a module has changed since this process began, or since its bytecode was written."""
    if not file.exists():
        return True
    bytecode = Path(cache_from_source(str(file)))
    compiled = bytecode.stat().st_mtime if bytecode.exists() else math.inf
    return file.stat().st_ctime > min(psutil.Process().create_time() - _CLOCK_SLACK_SECONDS, compiled)


def _forget(files: set[Path]) -> None:
    """Make the next import read these files again, as a notebook's second call must."""
    files = {file for file in files - built_in_files().keys() if file.suffix == ".py"}
    for file in files:
        # Bytecode is trusted by size and whole seconds, which a quick edit can leave as they were.
        with contextlib.suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
    for name in loaded_modules(files):
        if name != "__main__" and not name.startswith(_MODULE_PREFIX):
            del sys.modules[name]
            _digests.pop(name, None)
