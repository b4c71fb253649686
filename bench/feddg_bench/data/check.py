"""Looking a data set over, for `bench data check`."""

import io
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from feddg_bench.config.layers import load_layers
from feddg_bench.config.settings import Settings
from feddg_bench.config.study import Study
from feddg_bench.data import findings
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.dataset import Dataset, prepare, save_for_workers, with_seeded_split
from feddg_bench.data.images import decode
from feddg_bench.data.roles import choose_roles, set_aside_clients
from feddg_bench.data.sources import list_images
from feddg_bench.data.splits import federations
from feddg_bench.errors import InputError
from feddg_bench.system.files import file_stem
from feddg_bench.system.outputs import write_outputs

if TYPE_CHECKING:
    from feddg_bench.data.table import ImageTable

_SIDE = 8
"""Every image must be decoded to know that it can be. The smallest size keeps the cache of that small."""
_TILE = 64
_MARGIN = 130
_MOST_CLASSES = 70
_MOST_DOMAINS = 12


class Inspection(NamedTuple):
    dataset: Dataset
    settings: Settings
    targets: list[str]
    cache: Path
    stem: Path
    """What the paths of its pictures start with."""

    def picture(self, kind: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}-{kind}")


def inspect_data(study: Study, out: Path) -> Inspection:
    """Read and decode a data set, and write its contact sheet."""
    cache = cache_folder(study.cache)
    settings = load_layers("demo", study.config, study.settings_with_roles()).settings()
    listing = list_images(
        study.datasets[0], study.data, cache, settings.fixed_split, study.classes, study.columns
    )
    set_aside_clients(listing, settings)
    settings, targets = choose_roles(listing, settings, study.targets or None)
    dataset = with_seeded_split(prepare(listing, _SIDE, cache), settings)
    stem = file_stem(dataset.spec.name) or "data"
    found, content = Inspection(dataset, settings, targets, cache, out / stem), io.BytesIO()
    contact_sheet(dataset).save(content, "PNG")
    write_outputs(out, {found.picture("contact-sheet.png").name: content.getvalue()})
    return found


def require_trainable(found: Inspection) -> "ImageTable":
    """Refuse what `bench run` would refuse with the same roles and clients. Return the images' table."""
    dataset, settings = found.dataset, found.settings
    if dataset.unreadable:
        raise InputError(
            f"{len(dataset.unreadable)} image(s) can't be read. Replace them, or train with"
            " --skip-unreadable."
        )
    findings.require_classes_to_learn(dataset.spec, dataset.items, found.targets, settings)
    import torch

    from feddg_bench.data.partition import check_partition
    from feddg_bench.data.table import ImageTable

    table = ImageTable(save_for_workers(dataset, _SIDE, found.cache), torch.device("cpu"))
    for split in federations(dataset.spec, settings, found.targets):
        check_partition(table, split, settings)
    return table


def holdings(found: Inspection, table: "ImageTable", seed: int) -> list[tuple[str, str, str, int]]:
    """Count the training images by client, domain and class, in the federation of the first target."""
    from feddg_bench.data.partition import partition

    spec, lines = found.dataset.spec, []
    if found.settings.val_share:
        table.shuffle_split(seed)
    split = next(federations(spec, found.settings, found.targets))
    for shard in partition(table, split, found.settings, seed):
        images = shard.train.numpy()
        counts = Counter(zip(table.columns["domain"][images], table.columns["label"][images], strict=True))
        for (domain, label), count in sorted(counts.items()):
            lines.append((shard.name, spec.domains[domain], spec.classes[label], count))
    return lines


def contact_sheet(dataset: Dataset) -> Image.Image:
    """Draw a row for each class, with a few images from each domain."""
    from matplotlib import get_data_path

    classes, domains = dataset.spec.classes[:_MOST_CLASSES], dataset.spec.domains[:_MOST_DOMAINS]
    each = max(2, min(4, 16 // len(domains)))
    paths = defaultdict(list)
    for item in dataset.items:
        paths[item.label, item.domain].append(item.path)

    column, step = each * _TILE + 10, _TILE + 2
    sheet = Image.new("RGB", (_MARGIN + len(domains) * column, 50 + len(classes) * step), "#e4e4e4")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 13)
    for x, domain in enumerate(domains):
        draw.text((_MARGIN + x * column, 6), domain[: 8 * each], "black", font)
    for y, label in enumerate(classes):
        draw.text((6, 50 + y * step), label[:16], "black", font)
        for x, domain in enumerate(domains):
            for place, path in enumerate(paths[label, domain][:each]):
                tile = Image.fromarray(decode(Path(path).read_bytes(), _TILE - 2)[0])
                sheet.paste(tile, (_MARGIN + x * column + place * _TILE, 26 + y * step))
    shown = (
        f"{len(classes)} of {len(dataset.spec.classes)} classes, {len(domains)} of"
        f" {len(dataset.spec.domains)} domains"
    )
    draw.text((6, sheet.height - 20), shown, "black", font)
    return sheet
