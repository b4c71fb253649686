"""Finding again the data that stored runs were trained on."""

from pathlib import Path

from feddg_bench.data.dataset import Dataset, prepare_under
from feddg_bench.data.sources import is_named, list_images
from feddg_bench.errors import InputError
from feddg_bench.results.results import Results


def data_of(table: Results, data: Path | None, cache: Path) -> Dataset:
    """Prepare a table's images, from `data` or from where they were. Other images are refused."""
    claim = next(filter(None, (run.folder.claim() for run in table.runs.stored if run)), None)
    study = claim.study if claim else table.rows[0].study
    dataset = study.datasets[0] if study else table.data.name
    if dataset == "digits":
        data = None
    elif data and not is_named(dataset) and not (data.is_dir() and Path(dataset).is_file()):
        dataset, data = str(data), study.data if study and data.is_file() else None
    elif not data and study:
        data = study.data
    settings, classes = table.spec.settings, table.data.classes if table.data.class_subset else []
    listing = list_images(dataset, data, cache, settings.fixed_split, classes, study.columns if study else {})
    for item in [] if table.data.natural_clients else listing.items:
        item.client = ""
    found = prepare_under(listing, settings, cache)
    if (found.spec.fingerprint, found.spec.split_sha256) != (table.data.fingerprint, table.data.split_sha256):
        raise InputError(
            f"This copy of {table.data.title} differs, in images or split, from the one trained on. Check"
            " --data."
        )
    return found
