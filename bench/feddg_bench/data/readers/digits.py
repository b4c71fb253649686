"""The embedded set: scikit-learn's 1,797 handwritten digits, dealt into four styled domains.

The digits are the test part of the UCI optical digits set (E. Alpaydin and C. Kaynak, 1998).
"""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from feddg_bench.data.cache import generated_folder
from feddg_bench.system.files import json_digest

_VERSION = 1
_SIDE = 16
# Degrees of rotation, the power that thins or thickens strokes, ink, paper, noise, and cards dealt in turn.
_STYLES = {
    "chalk": (-30, 1.0, (235, 235, 220), (20, 35, 25), 14, 3),
    "marker": (-10, 0.6, (240, 225, 170), (15, 15, 30), 4, 5),
    "neon": (10, 1.4, (255, 205, 250), (20, 15, 20), 8, 4),
    "stencil": (30, 0.8, (205, 235, 255), (35, 25, 20), 20, 6),
}


def digits_folder(cache: Path) -> Path:
    """Return the cache's folder of digit images, which are drawn if any is missing or changed."""
    return generated_folder(cache / "unpacked" / json_digest(["digits", _VERSION])[:24], _draw)


def _draw(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    # NumPy keeps the streams of this older generator the same in every version.
    random = np.random.RandomState(0)
    deck = [name for name, style in _STYLES.items() for _ in range(style[-1])]
    shuffled = random.permutation(len(digits.target))
    for turn, index in enumerate(shuffled[np.argsort(digits.target[shuffled], kind="stable")]):
        domain = deck[turn % len(deck)]
        degrees, power, ink, paper, noise, _ = _STYLES[domain]
        stroke = Image.fromarray((digits.images[index] * 255 / 16).astype(np.uint8))
        stroke = stroke.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).rotate(
            degrees, Image.Resampling.BILINEAR
        )
        cover = (np.asarray(stroke)[..., None] / 255) ** power
        pixels = cover * ink + (1 - cover) * paper + random.normal(0, noise, (_SIDE, _SIDE, 1))
        path = folder / domain / str(digits.target[index]) / f"{index}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        # No compression, so the fingerprint doesn't depend on a zlib version.
        content = io.BytesIO()
        Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(content, "PPM")
        path.write_bytes(content.getvalue())
