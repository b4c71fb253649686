"""The JSON documents of earlier formats. Release 1 wrote format 1, and release 2 formats 1 and 2."""

from collections.abc import Callable
from typing import Any

from feddg_bench.config.request import assignments

Body = dict[str, Any]

# Release 1 had these in its reports' code. Parts now declare them, and records hold them.
_DECLARED: dict[str, Body] = {
    "ga": {"controls": ["size", "uniform"], "note": "GA: the {variant} variant, with step {step}."},
    "fedasam-swa": {"aliases": ["fedasam+swa"], "note": ""},
    "rsc": {"note": "RSC of version 1: the rule of GA's code, whose spatial mode drops positions at random."},
}


def upgrade(kind: str, format: int, body: Body) -> Body:
    """Give a document the shape of today's `kind`, which is the name of its class."""
    for last_format, step in _STEPS.get(kind, []):
        if format <= last_format:
            body = step(body)
    return body


def _spec(body: Body) -> Body:
    return body | {"method": _part(body["method"]), "weighting": _part(body["weighting"])}


def _part(body: Body) -> Body:
    if "note" in body or body["name"] not in _DECLARED:
        return body
    declared = _DECLARED[body["name"]]
    return body | declared | {"note": declared["note"].format_map(body["settings"])}


def _record(body: Body) -> Body:
    return body | {"spec": _spec(body["spec"])}


def _stage_record(body: Body) -> Body:
    return body | {"stage": _part(body["stage"])}


def _claim_with_request(body: Body) -> Body:
    """Turn release 1's command-line words into release 2's request."""
    words = body["arguments"]
    pairs = list(zip(words[::2], words[1::2], strict=False))
    request = {flag[2:]: value for flag, value in pairs if flag in ("--dataset", "--preset", "--data")}
    request["settings"] = assignments((value for flag, value in pairs if flag == "--set"), "--set")
    request["plugins"] = [value for flag, value in pairs if flag == "--plugin"]
    request["skip_unreadable"] = words[-1:] == ["--skip-unreadable"]
    stages = list(map(_part, body["stages"]))
    return body | {"request": request, "spec": _spec(body["spec"]), "stages": stages}


def _claim_with_study(body: Body) -> Body:
    study = dict(body["request"])
    study["methods"], study["datasets"] = study.pop("recipes", []), [study.pop("dataset")]
    named = dict(body["spec"]["settings"])
    for part in (body["spec"]["method"], body["spec"]["weighting"], *body["stages"]):
        named |= {f"{part['name']}.{field}": value for field, value in part["settings"].items()}
    # Release 1 listed a file only under its setting.
    files = {
        named[name]: path for name, path in study["settings"].items() if str(named.get(name))[:7] == "sha256:"
    }
    return body | {
        "study": study,
        "keep_models": study.pop("keep_models", "all"),
        "files": files | body.get("files", {}),
    }


def _journal(body: Body) -> Body:
    """Take the rounds' history out of the notes, and give entries and notes today's names."""
    if "history" in body:
        return body
    renamed = {"network": "model", "holding_model": "clients_with_model"}
    files, notes = ({renamed.get(k, k): v for k, v in body[key].items()} for key in ("files", "notes"))
    return body | {"files": files, "inline_history": notes.pop("rounds", []), "notes": notes}


def _search_as_plan(body: Body) -> Body:
    """Turn a file of `searches/`, with the trials of one recipe, target and seed, into a plan."""
    run = body["spec"]
    place = {
        "row": 0,
        "targets": run.get("shared_targets") or [run["target"]],
        "seed": run["seed"],
        "source": run.get("source"),
    }
    return {
        "rows": [{"spec": run, "stage": body["stage"], "tuning": body["tuning"]}],
        "cells": [place | trial | {"trial": number} for number, trial in enumerate(body["trials"])],
    }


_STEPS: dict[str, list[tuple[int, Callable[[Body], Body]]]] = {
    "Record": [(1, _record)],
    "StageRecord": [(1, _stage_record)],
    "Claim": [(1, _claim_with_request), (2, _claim_with_study)],
    "Plan": [(2, _search_as_plan)],
    "Journal": [(1, _journal)],
}
"""For each kind, the steps in order, each with the last format that needs it."""
