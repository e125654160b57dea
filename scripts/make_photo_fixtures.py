"""Writes one small image in several common encodings, each with Pillow's decoding of it as `NAME.expected.png`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "tests/fixtures/splat/photos"
EXIF_ORIENTATION_TAG = 0x0112


def save_fixture(image: Image.Image, name: str, **options: Any) -> None:
    """Saves `image` with the encoder `options`, and its expected decoding as 8-bit RGBA."""
    image.save(OUTPUT_DIRECTORY / name, **options)
    decoded = ImageOps.exif_transpose(Image.open(OUTPUT_DIRECTORY / name))
    if decoded.mode == "I;16":
        decoded = Image.fromarray(np.rint(np.asarray(decoded) / 257).astype(np.uint8))
    decoded.convert("RGBA").save(OUTPUT_DIRECTORY / f"{name}.expected.png")


def create_exif(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    return exif


def main() -> None:
    y, x = np.mgrid[:16, :24]
    rgba = Image.fromarray(np.stack([10 * x, 15 * y, 250 - 6 * (x + y), 255 - 9 * x], axis=-1).astype(np.uint8))
    rgb = rgba.convert("RGB")

    jpeg_options = {"quality": 95, "subsampling": 0}
    save_fixture(rgb, "rotated.jpg", exif=create_exif(6), **jpeg_options)
    save_fixture(rgb, "mirrored-progressive.jpg", exif=create_exif(5), progressive=True, **jpeg_options)
    save_fixture(rgb.convert("L"), "grayscale.jpg", **jpeg_options)
    save_fixture(rgb.convert("CMYK"), "cmyk.jpg", **jpeg_options)
    save_fixture(rgb, "restart-markers.jpg", restart_marker_blocks=2, **jpeg_options)
    save_fixture(rgb, "jpeg-named.png", format="JPEG", **jpeg_options)

    save_fixture(rgb, "rotated.png", exif=create_exif(8))
    save_fixture(rgba.convert("LA"), "grayscale-alpha.png")
    save_fixture(rgb.quantize(32), "palette.png", transparency=3)
    save_fixture(Image.fromarray((2000 * x + 900 * y).astype(np.uint16)), "16-bit.png")

    save_fixture(rgba, "rotated-alpha.webp", exif=create_exif(3), lossless=True)
    save_fixture(rgb, "lossy.webp", quality=95)


if __name__ == "__main__":
    main()
