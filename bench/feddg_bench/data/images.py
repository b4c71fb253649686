"""Decoding an image as a viewer shows it."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 120_000_000
# Some of these can't be decoded. They are listed so that they stop a run and aren't passed over.
EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jxl"),
}
# No format here starts another program, as EPS would.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")

# MAX_PIXELS takes the place of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.init()
_READABLE = [name for name in _FORMATS if name in Image.OPEN]


class UnreadableImage(Exception):
    """An image can't be decoded. The message says why."""


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def looks_like_image(path: str) -> bool:
    """Tell from a file's first bytes whether it is an image."""
    try:
        with Image.open(path, formats=_READABLE):
            return True
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:
        return True


def decode(content: bytes, side: int, cropped: bool = False) -> tuple[np.ndarray, tuple[int, int]]:
    """Return RGB pixels resized to side × side, and the width and height of what they show.

    That is the whole upright image, or if `cropped` its central square.
    """
    try:
        with Image.open(io.BytesIO(content), formats=_READABLE) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            stored.load()
            ImageOps.exif_transpose(stored, in_place=True)
            image = _to_rgb(stored)
            if cropped:
                return np.asarray(_central_square(image, side)), (min(image.size), min(image.size))
            return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)), image.size
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(
            "it is not in a known image format" if content else "the file is empty"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnreadableImage(str(error) or type(error).__name__) from error


def _central_square(image: Image.Image, side: int) -> Image.Image:
    """CLIP's input: the short side resized with bicubic, and a centre crop, rounded as torchvision does."""
    width, height = (int(side * length / min(image.size)) for length in image.size)
    if width * height > MAX_PIXELS:
        raise ValueError(f"it is too long a strip: resized, it would have more than {MAX_PIXELS:,} pixels")
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile:
        # A viewer, too, ignores a profile that is broken or is for another mode.
        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
                    or image
                )
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image to 8 bits. Pillow's own conversion clips at 255, which turns most of it white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        white = 1 if image.mode == "F" else 65535
    else:
        white = next((level for level in (1, 255, 65535) if values.max() <= level), values.max())
    grey = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
