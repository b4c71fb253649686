"""Finding the files of users' code: those that a file imports, and those that are loaded as it runs."""

import ast
import contextlib
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_HARNESS = Path(__file__).resolve().parents[1]
_MODULE_LOADERS = ("import_module", "__import__")
_FILE_LOADERS = ("spec_from_file_location", "SourceFileLoader", "run_path")
_listeners: list[Callable[[Path], None]] = []


def is_installed(file: Path) -> bool:
    """Tell whether a file belongs to Python, to the harness or to a library. An editable install doesn't."""
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.is_relative_to(_STANDARD_LIBRARY)
        or file.is_relative_to(_HARNESS)
        or any(_is_an_installed_package(folder) for folder in file.parents)
    )


@cache
def _is_an_installed_package(folder: Path) -> bool:
    """`pip install --target` lists what it installs in the same way, wherever that is."""
    if not (folder / "__init__.py").is_file() or folder.name == "feddg_methods":
        return False
    records = (record.read_text("utf-8") for record in folder.parent.glob("*.dist-info/RECORD"))
    return any(f"\n{folder.name}/__init__.py," in f"\n{record}" for record in records)


def with_imports(files: Iterable[Path]) -> set[Path]:
    """These files, and all that they import from outside the libraries, directly or not and in any line."""
    found, waiting, folders = set[Path](), list(files), list[Path]()
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            imported = map(Path.resolve, _imports_of(file, folders))
            waiting += [each for each in imported if not is_installed(each) or "feddg_methods" in each.parts]
    return found


def parsed(file: Path) -> ast.Module | None:
    """Parse a file. None if it is compiled, or is broken and may never be imported."""
    try:
        return ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError):
        return None


def _imports_of(file: Path, folders: list[Path]) -> list[Path]:
    """List the files that a file's lines load. The folders that it puts on `sys.path` join `folders`."""
    nodes = list(ast.walk(tree)) if (tree := parsed(file)) else []
    names, files = list[str](), list[Path]()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        if function.endswith(("sys.path.insert", "sys.path.append", "addsitedir")):
            folders += map(Path, _text_arguments(call, file))
        elif function.endswith(_MODULE_LOADERS):
            names += _text_arguments(call, file)[:1]
        elif function.endswith(_FILE_LOADERS):
            files += map(Path, _text_arguments(call, file))
        elif function.endswith("hub.load"):
            files += [Path(folder, "hubconf.py") for folder in _text_arguments(call, file)[:1]]
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += ["." * node.level + ".".join(filter(None, [node.module, a.name])) for a in node.names]
    files += [each for name in names for each in _files_of_module(name, file, folders)]
    return list(filter(Path.is_file, files))


def _text_arguments(call: ast.Call, file: Path) -> list[str]:
    """Work out those of a call's texts and paths that follow from the global names of its file."""
    loaded = loaded_modules([file])
    names = {"__file__": str(file), "Path": Path, **sys.modules}
    names |= vars(sys.modules[loaded[-1]]) if loaded else {}
    texts = []
    for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
        with contextlib.suppress(Exception):  # `on_load` catches what only a running function knows.
            if isinstance(value := eval(ast.unparse(argument), names), str | Path):
                texts.append(str(value))
    return texts


def _files_of_module(name: str, importer: Path, added_folders: list[Path]) -> Iterator[Path]:
    """Yield the files that a dotted name may stand for, its packages' too, without importing any."""
    pieces = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        folders = list(importer.parents)[level - 1 : level]
        yield from (folder / "__init__.py" for folder in folders)
    else:
        folders = [folder / pieces[0] for folder in added_folders]
        yield from (file for folder in folders for file in _module_files(folder))
        with contextlib.suppress(ImportError, ValueError):
            if spec := find_spec(pieces[0]):
                yield from [Path(spec.origin)] if spec.origin and spec.has_location else []
                folders += map(Path, spec.submodule_search_locations or [])
        pieces = pieces[1:]
    for piece in pieces:
        folders = [folder / piece for folder in folders]
        yield from (file for folder in folders for file in _module_files(folder))


def _module_files(stem: Path) -> list[Path]:
    return [stem / "__init__.py", *(Path(f"{stem}{suffix}") for suffix in all_suffixes())]


def loaded_modules(files: Iterable[Path]) -> list[str]:
    """Name the modules that were imported from these files."""
    wanted = set(files)
    names = {file.name for file in wanted}
    sources = {
        name: getattr(each, "__dict__", {}).get("__file__") for name, each in sys.modules.copy().items()
    }
    return [
        name
        for name, source in sources.items()
        if isinstance(source, str) and source.rpartition("/")[2] in names and Path(source).resolve() in wanted
    ]


@contextlib.contextmanager
def on_load(listener: Callable[[Path], None]) -> Iterator[None]:
    """Within this block, tell the listener of each of the user's files that her code loads."""
    _listen()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@cache
def _listen() -> None:
    sys.addaudithook(_audit)  # It can never be removed, so it is added once.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "exec" or not _listeners:
        return
    file = Path(getattr(arguments[0], "co_filename", ""))
    caller: FrameType | None = sys._getframe(1)
    while caller and caller.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        caller = caller.f_back
    # Libraries load files that they generate, such as torch.compile's.
    if caller and all(_is_users_file(each) for each in (file, Path(caller.f_code.co_filename))):
        _listeners[-1](file.resolve())


def _is_users_file(file: Path) -> bool:
    return file.is_file() and not is_installed(file.resolve()) and "feddg_methods" not in file.parts
