"""One run's state and scores, under a selection rule and in a metric."""

from statistics import fmean
from typing import Any

from feddg_bench.results.lines import Line
from feddg_bench.results.metrics import ACCURACY, Metric
from feddg_bench.results.selection import Rule
from feddg_bench.store.index import Summary
from feddg_bench.store.records import IN_DOMAIN, Scored

SCORES = ("round", "accuracy", "score", "source_val", "val_domain", "in_domain_test", "all_domains")
"""`score` is on the target and in the table's metric. With a `test_share`, `all_domains` is the plain mean
over the target and each source's test images."""
COLUMNS = (*SCORES, "model_sha256", "state", "reason", "summary", "adapted")


def scored(line: Line, rule: Rule, metric: Metric) -> dict[str, Any]:
    """The values of `COLUMNS`. The state is done, failed, unfinished or missing."""
    if not line.stored:
        return {"state": "missing"}
    summary, stage = line.stored.summary, line.recipe.stage
    adapted = summary.stages.get(stage.id) if summary and stage else None
    if summary and (adapted or not stage):
        scores = _of_kept_model(line, summary, adapted, rule, metric) or _of_best_round(line, summary, rule)
        return scores | {"state": "done", "summary": summary, "adapted": adapted}
    if reason := line.stored.folder.failure():
        return {"state": "failed", "reason": reason}
    # A trial's rounds are never shown, as it may yet lose.
    has_begun = not line.recipe.tuning and not summary and line.stored.folder.rounds_done()
    return {"state": "unfinished" if has_begun else "missing"}


def _of_kept_model(
    line: Line, summary: Summary, adapted: Scored | None, rule: Rule, metric: Metric
) -> dict[str, Any]:
    """Score the model that the run itself kept under this rule. Empty if it kept none."""
    if not (model := rule.model_of(summary)):
        return {}
    spec, held_out = line.recipe.spec, adapted or model
    by_domain = held_out.scores or {line.target: {ACCURACY.name: held_out.accuracy}}
    scores = {name: own.get(metric.name) for name, own in by_domain.items()}
    sources = [line.source] if line.source else spec.sources_for(line.target)
    on_all = [scores.get(domain) for domain in [line.target, *sources]]
    return {
        "round": model.round,
        "model_sha256": model.model_sha256,
        "accuracy": by_domain[line.target][ACCURACY.name],
        "score": scores[line.target],
        "source_val": model.source_val,
        "val_domain": model.val_domain,
        "in_domain_test": scores.get(IN_DOMAIN),
        "all_domains": fmean(on_all) if spec.settings.test_share and None not in on_all else None,  # type: ignore[arg-type]
    }


def _of_best_round(line: Line, summary: Summary, rule: Rule) -> dict[str, Any]:
    record = line.stored and line.stored.folder.record()
    assert record
    rounds = [played.on_target(line.target) for played in record.rounds]
    best = rule.choose(rounds)
    kept = {model.round: model.model_sha256 for model in (summary.selected, summary.last)}
    return {
        "round": best,
        "model_sha256": kept.get(best),
        **dict.fromkeys(("accuracy", "score"), rounds[best].target_accuracy),
        "source_val": rounds[best].source_val,
        "val_domain": rounds[best].val_domain,
    }
