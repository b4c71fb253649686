"""Made-up records with known numbers, for testing reports."""

from pathlib import Path

from feddg_bench.config.layers import preset_settings
from feddg_bench.data.catalog import KNOWN
from feddg_bench.results.metrics import METRICS
from feddg_bench.store import documents
from feddg_bench.store.identity import DataSpec, PartSpec, RunSpec
from feddg_bench.store.records import (
    ClientRound,
    Copies,
    Cost,
    Environment,
    KeptModel,
    Record,
    Round,
    StageRecord,
)
from feddg_bench.store.runs import RunFolder
from feddg_bench.system.files import json_digest

PACS = ("photo", "art_painting", "cartoon", "sketch")
GA_NOTE = "GA: the {variant} variant, with step {step}."
ENVIRONMENT = Environment(versions={}, device="cpu", threads=1, precision="fp32")


def part(label):
    if label == "fedasam-swa":
        return PartSpec.of_stack([part("fedasam"), part("swa")])
    name, *given = label.split(":")
    settings = {"variant": "paper", "step": 0.05} if name == "ga" else {}
    settings |= dict(each.split("=") for each in given)
    title = {"ga": "GA", "fedavg": "FedAvg"}.get(name, name)
    declared = {"controls": ["size", "uniform"], "note": GA_NOTE.format_map(settings)} if name == "ga" else {}
    return PartSpec(
        name=name,
        label=label,
        title=title,
        version=1,
        code=None,
        settings=settings,
        shares="",
        caveat="",
        **declared,
    )


def scored(target, accuracy, classes):
    """Every class has this recall, so that the three metrics agree."""
    each = dict.fromkeys(("images", "predicted"), [10_000] * classes) | {
        "correct": [round(100 * accuracy)] * classes
    }
    return {
        "accuracy": accuracy,
        "scores": {target: dict.fromkeys(METRICS, accuracy)},
        "counts": {target: each},
    }


def store(
    recipe,
    target,
    seed,
    accuracy,
    source_val=None,
    dataset="pacs",
    stages=(),
    results="results/runs",
    preset="paper",
    environment=ENVIRONMENT,
    images=None,
    sizes=(100,) * 5,
    **settings,
):
    """`accuracy` is one number, or one for each round."""
    known, (method, _, weighting) = KNOWN[dataset], recipe.partition("+")
    domains = [domain.name for domain in known.domains]
    data = DataSpec(
        name=dataset,
        title=known.title,
        domains=domains,
        letters=[domain.letter for domain in known.domains],
        classes=list(map(str, range(known.class_count))),
        images=images or sum(domain.counts[0] for domain in known.domains),
        skipped=0,
        fingerprint=json_digest(dataset),
        split="official",
        split_sha256="0",
        has_copies=False,
    )
    chosen = dict(preset_settings(preset)) | {"copies": "score"} | settings
    spec = RunSpec(
        data=data,
        method=part(method),
        weighting=part(weighting or "size"),
        preset=preset,
        settings=chosen,
        target=target,
        seed=seed,
    )
    accuracies = accuracy if isinstance(accuracy, tuple) else (accuracy,)
    sources = [name for name in domains if name != target]
    sizes = sizes[: len(sources)]
    weights = [1 / len(sizes) if weighting else size / sum(sizes) for size in sizes]
    clients = [
        ClientRound(
            client=name, weight=weight, local_loss=1, global_loss=2, local_accuracy=90, global_accuracy=80
        )
        for name, weight in zip(sources, weights, strict=True)
    ]
    rounds = [
        Round(source_val=val, target_accuracy=score, bytes_sent=1, clients=clients, notes=[])
        for val, score in zip(source_val or [80] * len(accuracies), accuracies, strict=True)
    ]
    digest = json_digest([recipe, target, seed, accuracy])
    last = KeptModel(
        round=len(rounds) - 1,
        source_val=80,
        model_sha256=digest,
        **scored(target, accuracies[-1], known.class_count),
    )
    record = Record(
        spec=spec,
        selected=last,
        last=last,
        exported=False,
        rounds=rounds,
        client_sizes=dict(zip(sources, sizes, strict=True)),
        cost=Cost(up={"model": 2_000_000}, down={"model": 3_000_000}, steps=7, frozen_left_out=True),
        diagnostics={},
        initial_sha256="",
        environments=[environment],
        copies=Copies(targets={target: 0}, validation=0, in_domain_test=0),
    )
    folder = RunFolder(Path(results), spec.id)
    documents.write(folder.record_file, record)
    for name, score in dict(stages).items():
        adapted = StageRecord(
            stage=part(name),
            **scored(target, score, known.class_count),
            model_sha256=digest,
            shuffle_seed=seed,
            seconds=1,
            environment=ENVIRONMENT,
        )
        documents.write(folder.stage_file(adapted.stage), adapted)
    return folder


def store_row(recipe, by_seed, dataset="pacs", **options):
    """Each seed's number on every target, or its numbers by target."""
    for seed, scores in enumerate(by_seed):
        for index, domain in enumerate(KNOWN[dataset].domains):
            store(
                recipe,
                domain.name,
                seed,
                scores[index] if isinstance(scores, list) else scores,
                dataset=dataset,
                **options,
            )
