"""The readers of images and data URLs."""

import base64
import itertools
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageDraw

from llamaloom import InputError
from llamaloom.chat import images as album
from llamaloom.host import images
from llamaloom.host.images import read_image
from tests.support.tiny_vision import file_of, picture, url_of

SMALL = picture(0, (12, 8))
PNG = file_of(SMALL)
TEXT = base64.b64encode(PNG).decode()
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def pixels(source):
    return np.asarray(read_image(source, "it").decoded()).astype(int)


def header_only(width, height):
    def chunk(kind, data=b""):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    return PNG[:8] + chunk(b"IHDR", struct.pack(">IIB4x", width, height, 8)) + chunk(b"IDAT")


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_and_turned_as_its_exif_says(format):
    image, exif = Image.new("RGB", (32, 16), "red"), Image.Exif()
    image.paste("blue", (16, 0, 32, 16))
    exif[0x0112] = 6
    found = pixels(file_of(image, format, exif=exif))
    assert found.shape == ((16, 32, 3) if format in ("GIF", "BMP") else (32, 16, 3))
    np.testing.assert_allclose([found[1, 1], found[-2, -2]], [(255, 0, 0), (0, 0, 255)], atol=12)


def test_a_pil_image_is_turned_once_and_left_unchanged(tmp_path):
    (exif := Image.Exif())[0x0112] = 8
    SMALL.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        assert (pixels(image) == np.rot90(SMALL)).all()
        assert (pixels(read_image(image, "it").data_url()) == np.rot90(SMALL)).all()
        assert image.size == SMALL.size


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("LA", (0, 128), "PNG", 127),
        ("I;16", 0x8000, "PNG", 128),
        ("I;16B", 0x8080, "TIFF", 128),
        ("1", 1, "TIFF", 255),
        ("CMYK", (0, 0, 0, 255), "JPEG", 0),
    ],
)
def test_other_modes_look_as_on_a_white_page(mode, colour, format, expected):
    assert (pixels(file_of(Image.new(mode, (8, 8), colour), format)) == expected).all()


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        ("float32", 0, 1),
        ("float32", 0, 255),
        ("float32", -1e-6, 1e-6),
        ("float32", 270, 300),
        ("int32", -1000, 3000),
        ("int32", 0, 2**31 - 1),
        ("uint32", 0, 2**32 - 1),
        ("uint16", 0, 1023),
    ],
)
def test_deep_grey_values_are_scaled(kind, black, white):
    ramp = np.tile(np.linspace(0, 1, 16), (4, 1))
    data = file_of(Image.fromarray((black + ramp * (white - black)).astype(kind)), "TIFF")
    if kind == "uint32":
        signed = struct.pack("<HHIH", 339, 3, 1, 2)
        data = data.replace(signed, signed[:-2] + b"\1\0")
    np.testing.assert_allclose(pixels(data)[..., 0], 255 * ramp, atol=1)


def test_missing_values_are_black_and_do_not_set_the_scale():
    values = np.array([[np.nan, np.inf, -3.4e38, 0.2, 0.8]], np.float32)
    assert pixels(Image.fromarray(values))[0, :, 0].tolist() == [0, 0, 0, 51, 204]
    assert not pixels(Image.fromarray(values[:, :3])).any()


@pytest.mark.parametrize("format", ["PNG", "GIF"])
@pytest.mark.parametrize(
    ("inks", "ground"), [(["black", "red"], 255), (["white"], 0), (["white", "black"], 128)]
)
def test_writing_on_a_clear_ground_can_be_seen(inks, ground, format):
    image = Image.new("RGBA", (64, 32))
    for row, ink in enumerate(inks):
        ImageDraw.Draw(image).text((4, 14 * row), "Hello", ink)
    found = pixels(file_of(image, format))
    assert (found[-1, -1] == ground).all() and np.abs(found - ground).max() > 100


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_data_does_not_hide_the_picture(format):
    assert pixels(file_of(SMALL, format, exif=b"Exif\0\0junk" * 4)).shape == (8, 12, 3)
    turned_in_inches = struct.pack("<HHIIHHII", 0x0112, 3, 1, 6, 0x0128, 3, 1, 2)
    for tag, kind in itertools.product((0x010F, 0x011A, 0x8769), range(1, 13)):
        tags = turned_in_inches + struct.pack("<HHII", tag, kind, 1, 8)
        exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + tags + bytes(4)
        assert pixels(file_of(SMALL, format, exif=exif)).shape == (12, 8, 3)


def test_a_pil_image_whose_png_would_pass_the_limit_is_kept_as_jpeg(monkeypatch):
    noise = np.random.default_rng(0).integers(100, 140, (200, 200, 3), np.uint8)
    monkeypatch.setattr(images, "MAX_BYTES", noise.size // 2)
    url = read_image(Image.fromarray(noise), "it").data_url()
    assert url.startswith("data:image/jpeg") and np.abs(pixels(url) - noise).mean() < 10


@pytest.mark.parametrize(
    "url",
    [
        f"DATA:IMAGE/JPEG;BASE64,{TEXT}",
        f"data:;base64,{TEXT.rstrip('=')}",
        f"data:image/png;charset=utf-8; base64, {TEXT}\n",
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PNG).decode()}",
        f"data:image/png;base64,{quote(TEXT, safe='')}",
    ],
    ids=range(6),
)
def test_data_urls_as_clients_write_them(url):
    assert read_image(url, "it").data == PNG


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("cat.png", "must be a data URL"),
        (f"data:image/png,{TEXT}", "must begin like"),
        ("data:image/png;base64,", "not a PNG, JPEG"),
        ("data:image/png;base64,é", "not valid base64"),
        (f"data:image/png;base64,b'{TEXT}'", "not valid base64"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a PNG, JPEG"),
        (PNG[:-40], "is damaged"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "is a HEIC image"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(99), "is a HEIC image"),
        (header_only(9000, 9000), "9,000 by 9,000 pixels; the limit is 80,000,000"),
        (header_only(10_000, 10_000), "80,000,000"),
        (header_only(60_000, 60_000), "limit of 80,000,000"),
        (header_only(201, 1), "at most 200 times"),
        (Image.new("RGB", (0, 0)), "0 by 0"),
        (np.zeros((2, 2)), "not ndarray"),
    ],
    ids=range(15),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        pixels(source)


def test_bytes_are_counted_before_they_are_read(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr(images, "MAX_BYTES", len(PNG) - 1)
    for source in (PNG, url_of(PNG), tmp_path / "a.png"):
        with pytest.raises(InputError, match="over the limit"):
            read_image(source, "it")
    for path in (tmp_path, tmp_path / "none.png"):
        with pytest.raises(InputError, match="cannot be read"):
            read_image(path, "it")


@pytest.mark.parametrize(
    ("source", "fitting", "cause"),
    [(PNG, 256, "256 images"), (header_only(8000, 8000), 15, "1,000,000,000 pixels")],
    ids=("count", "pixels"),
)
def test_a_prompts_images_are_limited_together(source, fitting, cause):
    held = album.Album(lambda: True)
    for _ in range(fitting):
        held.add(source, "it")
    with pytest.raises(InputError, match=cause):
        held.add(source, "it")


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(min(len(data), draw.choice((200, 9999))) or 1)
        data[at : at + draw.choice((0, 1, 1, 1, 4, 9999))] = draw.randbytes(draw.choice((0, 1, 1)))
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_mutated_file_or_url_gives_pixels_or_an_input_error(format):
    (exif := Image.Exif())[0x0112] = 6
    data, draw, read = file_of(SMALL, format, exif=exif), random.Random(0), 0
    for _ in range(100):
        for source in (mutated(data, draw), mutated(url_of(data).encode(), draw).decode("latin-1")):
            try:
                file = read_image(source, "it")
                image = file.decoded() if file.pixels < 1 << 20 else None
            except InputError:
                continue
            assert not image or len(image.tobytes()) == 3 * file.pixels
            read += 1
    assert 0 < read < 200
