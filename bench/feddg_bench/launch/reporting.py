"""From a planned study to its report."""

from collections.abc import Sequence
from pathlib import Path

from feddg_bench.config.study import Resources
from feddg_bench.engine.jobs import Outcome
from feddg_bench.launch.training import train
from feddg_bench.reporting.leaderboard import report_kind
from feddg_bench.reporting.report import Report, require_room_for_report
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.results.loading import load
from feddg_bench.study.plan import Planned
from feddg_bench.system.files import file_stem, json_digest, require_writable

_LONGEST_NAME = 48


def train_and_report(
    planned: Planned, resources: Resources, reports: Path | None, suites: Sequence[Suite] = ()
) -> tuple[Report, list[Outcome]]:
    """Train what isn't stored yet, if the report could then be written. Return that, and the failures."""
    if reports:
        require_writable(reports)
        require_room_for_report(reports, report_folder(planned), suites)
    plan, failures = train(planned, resources)
    study = planned.study
    results = load([study.results], plan, rule=planned.rule)
    partial = study.until_round is not None
    return report_kind(suites)(results, study.baseline, suites, partial, margin=study.margin), failures


def report_folder(planned: Planned) -> str:
    """Name a study's own folder by its data and its suite or recipes, and by a digest of all its runs."""
    study, rows = planned.study, planned.plan.rows
    what = [Path(study.suite).stem] if study.suite else [row.spec.recipe(row.stage) for row in rows]
    words = dict.fromkeys(
        [*(row.spec.data.name for row in rows), *what, *(["tuned"] if study.trials else [])]
    )
    digest = json_digest([planned.plan.id, planned.rule.name, study.suite and Path(study.suite).name])
    return f"{file_stem(' '.join(words))[:_LONGEST_NAME].rstrip('-')}-{digest[:6]}".lstrip("-")
