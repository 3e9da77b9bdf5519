import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

from trainctl.data.image.decode import UnreadableImage, decode, open_image
from trainctl.data.image.pixel_range import find_pixel_ranges
from trainctl.data.labelled.samples import FolderFiles, Samples


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(9, 6), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((6, 9) if orientation > 4 else (9, 6))
    assert np.array_equal(open_image(data), expected)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


def deep(value):
    return Image.fromarray(np.full((4, 4), value, dtype=np.uint16))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("L", (4, 4), 77)), (77, 77, 77)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(palette()), (10, 200, 30)),
        (saved(palette(), "GIF"), (10, 200, 30)),
        (saved(palette(), transparency=1), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (saved(deep(100 * 257)), (100, 100, 100)),
        (saved(deep(100 * 257), "TIFF"), (100, 100, 100)),
        (saved(deep(2048)), (8, 8, 8)),  # without a data set's own range
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_gives_its_colour(data, colour):
    pixels = decode(data, 3, (2, 2))
    assert pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - colour).max() <= 1


def test_real_files_keep_their_detail(shared):
    files = [path for path in (shared / "data" / "image-formats").iterdir() if path.suffix != ".txt"]
    assert len(files) == 7
    for path in files:
        samples = Samples(path)
        samples.add("", path.name)
        samples.files = FolderFiles(str(path.parent), samples.names)
        pixels = decode(path, 3, (64, 64), ranges=find_pixel_ranges(samples))
        assert len(np.unique(pixels)) > 15, path
        assert 10 < pixels.mean() < 245, path


def test_a_path_bytes_and_an_image_agree():
    noise(30, 20).save("a.png")
    first, *others = (decode(each, 1, (8, 8)) for each in ("a.png", Path("a.png").read_bytes(), noise(30, 20)))
    assert first.shape == (8, 8, 1)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("size", [(100, 61), (45, 90), (20, 17)])
def test_geometry_is_torchvisions(size):
    from torchvision import transforms

    image = noise(*size).point(lambda value: 64 + value // 2)  # so that the filter's overshoot is never clipped
    reference = transforms.Compose([transforms.Resize(36, Image.BICUBIC), transforms.CenterCrop(32)])(image)
    assert np.abs(decode(image, 3, (32, 32), 0.875, "bicubic").astype(int) - reference).max() <= 2


def test_a_big_jpeg_is_decoded_small():
    data = saved(Image.new("RGB", (1600, 1200), "teal"), "JPEG")
    assert open_image(data, at_least=140).size == (200, 150)
    assert open_image(data, at_least=160).size == (400, 300)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImage, match="limit of 150,000,000 pixels"):
        open_image(bytes(data))


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>404</html>", saved(noise(64, 64), "JPEG")[:1200], saved(noise(64, 64))[:900], b"%!PS-Adobe-3.0 EPSF"],
    ids=["empty", "page", "cut jpeg", "cut png", "postscript"],
)
def test_a_damaged_file_is_named(content):
    Path("broken.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=r"broken\.jpg"):
        decode("broken.jpg", 3, (8, 8))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_is_passed_over():
    data = saved(noise(9, 6), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    assert isinstance(Image.open(io.BytesIO(data)), JpegImagePlugin.JpegImageFile)
    assert open_image(data).size == (9, 6)
