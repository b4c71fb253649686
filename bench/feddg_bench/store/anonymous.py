"""Taking out of a bundle what could name its author."""

import getpass
import re
import socket
from pathlib import Path
from typing import Any

from feddg_bench.config.study import RESULTS, Study
from feddg_bench.errors import InputError
from feddg_bench.store.bundle import PLUGINS
from feddg_bench.store.claims import Claim
from feddg_bench.store.plans import Plan, PlannedRow

_FOLDERS = re.compile(r"(^|(?<==)|(?<=clip:))[~.]*/([^/=]*/)*")
_HOME = re.compile(r"/(home|Users)/\w|[A-Z]:\\+Users")
_NAMES_OF_NOBODY = {"root", "user", "admin", "ubuntu", "runner", "localhost", "test", "main", "data", "node"}


def anonymous_plan(plan: Plan) -> Plan:
    return plan.model_copy(
        update={"study": plan.study and _study(plan.study), "rows": list(map(_row, plan.rows))}
    )


def anonymous_claim(claim: Claim) -> Claim:
    files = {name: Path(file.name) for name, file in claim.files.items()}
    return claim.model_copy(update={"study": _study(claim.study), "files": files, "command": ""})


def _row(row: PlannedRow) -> PlannedRow:
    tuning = row.tuning
    if tuning and tuning.space_file:
        tuning = tuning.model_copy(update={"space_file": Path(tuning.space_file.name)})
    return row.model_copy(update={"study": row.study and _study(row.study), "tuning": tuning})


def _study(study: Study) -> Study:
    places: dict[str, Any] = {"data": None, "cache": None, "results": RESULTS, "reuse": []}
    plugins = [Path(PLUGINS, plugin.name) for plugin in study.plugins]
    return Study.model_validate(_file_names(study.model_dump(mode="json")) | places | {"plugins": plugins})


def _file_names(value: Any) -> Any:
    """Leave only the last name of each path, wherever in a value it stands."""
    if isinstance(value, dict):
        return {name: _file_names(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(_file_names, value))
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def require_anonymous(source: object, content: bytes, is_users_text: bool) -> None:
    """Refuse a file with a path in a home folder, or the user's own text with her name or her machine's."""
    patterns = [_HOME.pattern, re.escape(f"{Path.home()}/")] if Path.home().name else [_HOME.pattern]
    if is_users_text:
        names = {getpass.getuser(), socket.gethostname().partition(".")[0]} - _NAMES_OF_NOBODY
        patterns += [rf"(?i:\b{re.escape(name)}\b)" for name in sorted(names) if len(name) > 2]
    text = content.decode(errors="replace")
    if found := re.search("|".join(patterns), text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{source}, line {line}: '{found[0]}' could name you, so no bundle is written. Take it out. An"
            " edit of a plugin's comments changes no run's id."
        )
