"""Turns a PIL image of any mode into the RGB picture that a person would see."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

_ORIENTATION, _SAMPLE_FORMAT, _UNSIGNED = 0x0112, 339, (1,)
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# The values that usually stand for white where a pixel has more than 8 bits.
_WHITES = (1, 255, 65_535)
# Maps mark missing data with the largest float, or the smallest.
_NO_DATA = 1e38
# White, black and grey, in order of preference. A ground hides what is this close to its shade.
_GROUNDS, _CLOSE = (255, 0, 128), 32
_NEGLIGIBLE = 0.02
_SAMPLE = 2048


def upright_rgb(image: Any) -> Any:
    """The picture, turned as its EXIF data says. `image` is left as it is."""
    from PIL import Image

    image.load()
    turn = None
    # A camera or an editor often writes EXIF data that Pillow cannot parse.
    with suppress(Exception):
        turn = Image.Transpose[_TURNS[image.getexif()[_ORIENTATION]]]
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _in_8_bits(image: Any) -> Any:
    """Scale deep grey values, which Pillow would clip."""
    from PIL import Image

    values = np.asarray(image)
    # Pillow reads a TIFF's unsigned 32 bits as signed ones.
    if image.mode == "I" and image.format == "TIFF":
        unsigned = image.tag_v2.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
        values = values.view(np.uint32) if unsigned else values
    values = values.astype(np.float32)
    known = np.abs(values) < _NO_DATA
    if not known.any():
        return Image.new("L", image.size)
    low, high = values.min(where=known, initial=np.inf), values.max(where=known, initial=-np.inf)
    black, white = _range(float(low), float(high))
    values[~known] = black
    values -= black
    values /= (white - black) / 255
    return Image.fromarray(values.round(out=values).astype(np.uint8))


def _range(low: float, high: float) -> tuple[float, float]:
    """The values for black and white: the usual ones, unless the picture would then be faint."""
    white = next((white for white in _WHITES if high <= white), high)
    if low == high:
        return min(low, 0), white
    return (0, white) if low >= 0 and high - low >= white / 4 else (low, high)


def _on_a_ground(image: Any) -> Any:
    """Fill the clear parts with a shade against which the rest can be seen."""
    from PIL import Image

    # Taking out a channel holds the GIL, so a large image is judged by a sample of its pixels.
    sample = image.resize([min(side, _SAMPLE) for side in image.size], Image.Resampling.NEAREST)
    counts = sample.convert("L").histogram(sample.getchannel("A"))

    def hidden(shade: int) -> float:
        near = sum(counts[max(0, shade - _CLOSE) : shade + _CLOSE])
        return float(max(near, _NEGLIGIBLE * sum(counts)))

    page = Image.new("RGB", image.size, (min(_GROUNDS, key=hidden),) * 3)
    page.paste(image, mask=image)
    return page
