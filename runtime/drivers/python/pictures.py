"""Gives a picture the look that a viewer would, in a size and format that providers accept."""

from __future__ import annotations

import io
import math
from array import array
from typing import Any

TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp", "image/tiff")
# Model providers scale larger images down, or refuse them.
MAX_SIDE_PIXELS = 2000
_MAX_BYTES = 1_500_000
_ORIENTATION = 0x0112
_LIGHT = 230


def from_file(mime: str, data: bytes) -> tuple[str, bytes]:
    """What is no picture, is fit already, or cannot be read here, is returned as it is."""
    if mime not in TYPES:
        return mime, data
    try:
        from PIL import Image

        image = Image.open(io.BytesIO(data))
        if len(data) <= _MAX_BYTES and _is_fit(image):
            # Its name may have said otherwise.
            return f"image/{image.format}".lower(), data
        return for_viewer(image)
    except Exception:
        return mime, data


def for_viewer(image: Any) -> tuple[str, bytes]:
    """The type and content of a PIL image. It is a PNG unless that would be too large."""
    from PIL import ImageOps

    # This makes a copy, so that the code's own image stays as it is.
    image = _opaque(_in_8_bits(ImageOps.exif_transpose(image)))
    image.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    data = _encoded(image, "png")
    if len(data) <= _MAX_BYTES:
        return "image/png", data
    image = image.convert("RGB")
    while len(data := _encoded(image, "jpeg", quality=85)) > _MAX_BYTES:
        image.thumbnail([max(image.size) * 3 // 4] * 2)
    return "image/jpeg", data


def _is_fit(image: Any) -> bool:
    if image.format not in ("PNG", "JPEG") or max(image.size) > MAX_SIDE_PIXELS:
        return False
    if image.getexif().get(_ORIENTATION, 1) != 1 or "transparency" in image.info:
        return False
    return image.mode in ("1", "L", "P", "RGB") or (image.mode == "RGBA" and _is_opaque(image))


def _in_8_bits(image: Any) -> Any:
    """PIL would clip the values, which leaves most such images white."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda value: value / 257).convert("L")
    if image.mode in ("I", "F"):
        low, high = _finite_range(image)
        if low == high:
            return image.convert("L")
        scale = 255 / (high - low)
        return image.convert("F").point(lambda value: value * scale - low * scale).convert("L")
    is_plain = image.mode in ("1", "L", "RGB") and "transparency" not in image.info
    return image if is_plain else image.convert("RGBA")


def _finite_range(image: Any) -> tuple[float, float]:
    values = image.getextrema()
    if not all(map(math.isfinite, values)):
        values = array("f", filter(math.isfinite, array("f", image.tobytes()))) or [0]
    return min(values), max(values)


def _opaque(image: Any) -> Any:
    """Some providers show what is transparent as black, which hides dark text."""
    from PIL import Image, ImageStat

    if image.mode != "RGBA" or _is_opaque(image):
        return image
    alpha = image.getchannel("A")
    drawn = ImageStat.Stat(image.convert("L"), alpha)
    is_light = drawn.count[0] > 0 and drawn.mean[0] > _LIGHT
    background = Image.new("RGB", image.size, "#404040" if is_light else "white")
    background.paste(image, mask=alpha)
    return background


def _is_opaque(image: Any) -> bool:
    return bool(image.getchannel("A").getextrema()[0] == 255)


def _encoded(image: Any, kind: str, **options: object) -> bytes:
    data = io.BytesIO()
    image.save(data, format=kind, **options)
    return data.getvalue()
