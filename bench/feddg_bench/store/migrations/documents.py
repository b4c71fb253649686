"""The JSON documents of earlier formats. Release 1 wrote format 1, and release 2 formats 1 and 2."""

from collections.abc import Callable
from typing import Any

from feddg_bench.config.request import assignments

Body = dict[str, Any]

# Release 1 had these in its reports' code. Parts now declare them, and records hold them.
_DECLARED: dict[str, Body] = {
    "ga": {"controls": ["size", "uniform"], "note": "GA: the {variant} variant, with step {step}."},
    "rsc": {"note": "RSC of version 1: the rule of GA's code, whose spatial mode drops positions at random."},
}


def upgrade(kind: str, format: int, body: Body) -> Body:
    """Give a document the shape of today's `kind`, which is the name of its class."""
    for last_format, step in _STEPS.get(kind, []):
        if format <= last_format:
            body = step(body)
    return body


def _spec(body: Body) -> Body:
    return body | {"method": _as_stack(_part(body["method"])), "weighting": _part(body["weighting"])}


def _part(body: Body) -> Body:
    if "note" in body or body["name"] not in _DECLARED:
        return body
    declared = _DECLARED[body["name"]]
    return body | declared | {"note": declared["note"].format_map(body["settings"])}


def _as_stack(method: Body) -> Body:
    """FedASAM* was one part. It is the stack of that name today, with the same id."""
    if method["name"] != "fedasam-swa" or method["code"] or "members" in method:
        return method
    typed = method["label"].split(":")[1:]
    members: list[Body] = []
    for name, title in (("fedasam", "FedASAM"), ("swa", "SWA")):
        shown = [text for text in typed if _owner(text.partition("=")[0]) == name]
        settings = {key: value for key, value in method["settings"].items() if _owner(key) == name}
        own = {"name": name, "title": title, "label": ":".join([name, *shown]), "settings": settings}
        members.append(method | own | {"aliases": [], "version": method["version"] if name == "swa" else 1})
    label = "+".join(member["label"] for member in members)
    return method | {"label": label, "title": "FedASAM + SWA", "aliases": [], "members": members}


def _owner(field: str) -> str:
    return "swa" if field in ("start", "cycle", "final_lr") else "fedasam"


def _by_member(values: Body) -> Body:
    split = ((*key.rpartition("."), value) for key, value in values.items())
    return {
        (_owner(field) if part == "fedasam-swa" else part) + dot + field: own
        for part, dot, field, own in split
    }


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
        "spec": _spec(body["spec"]),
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
    run, tuning, trials = _spec(run), body["tuning"], body["trials"]
    if "members" in run["method"]:
        held = list(_by_member(dict.fromkeys(tuning["held"])))
        tuning = tuning | {"space": _by_member(tuning["space"]), "held": held}
        trials = [trial | {"drawn": _by_member(trial["drawn"])} for trial in trials]
    return {
        "rows": [{"spec": run, "stage": body["stage"], "tuning": tuning}],
        "cells": [place | trial | {"trial": number} for number, trial in enumerate(trials)],
    }


_STEPS: dict[str, list[tuple[int, Callable[[Body], Body]]]] = {
    "Record": [(1, _record)],
    "RunSpec": [(2, _spec)],  # In an exported model.
    "StageRecord": [(1, _stage_record)],
    "Claim": [(1, _claim_with_request), (2, _claim_with_study)],
    "Plan": [(2, _search_as_plan)],
    "Journal": [(1, _journal)],
}
"""For each kind, the steps in order, each with the last format that needs it."""
