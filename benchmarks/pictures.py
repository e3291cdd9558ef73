"""Pictures of a few coloured shapes, and questions about them."""

from __future__ import annotations

import base64
import io
from random import Random

QUESTIONS = (
    "Describe this picture.",
    "How many shapes are there?",
    "What colour is the largest shape?",
    "What is on the left?",
    "Is there a circle? Say where.",
    "Which colours do you see?",
    "What colour is the background?",
    "Write a caption for it.",
)
_COLOURS = ("red", "green", "blue", "orange", "purple", "black", "yellow", "brown")


def picture(random: Random, size: tuple[int, int] = (640, 480)) -> bytes:
    """A PNG file of one to three shapes in a row."""
    # Imported late, to keep it out of the peak memory of the other jobs.
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, random.choice(("white", "lightgrey", "lightblue", "beige")))
    draw, colours = ImageDraw.Draw(image), random.sample(_COLOURS, random.randint(1, 3))
    width, height = size[0] / len(colours), size[1]
    for index, colour in enumerate(colours):
        radius = min(width, height) * random.uniform(0.25, 0.45)
        centre = width * (index + 0.5), random.uniform(radius, height - radius)
        draw.regular_polygon((*centre, radius), random.choice((3, 4, 90)), fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def part(png: bytes) -> dict[str, object]:
    """The picture as a part of OpenAI's messages."""
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
