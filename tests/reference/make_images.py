"""Draw the pictures under tests/fixtures/images, and save one of them in the ways that users do.

For each file in `saved`, `shown` has a plain PNG of what a viewer shows, as Pillow decodes it.
"""

from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

IMAGES = Path(__file__).resolve().parent.parent / "fixtures" / "images"
SHAPES = {
    "wide": (640, 240),
    "tall": (201, 523),
    "square": (300, 300),
    "small": (31, 17),
    "strip": (2600, 30),
}
NUMBERS = (17, 42, 58, 93, 264, 371, 605, 829)
COLOURS = ("crimson", "seagreen", "royalblue", "orange", "purple")


def scene(size: tuple[int, int], turn: int) -> Image.Image:
    """A house under a sun. It has no symmetry, so any flip or turn shows."""
    width, height = size
    wall, roof, ground = (COLOURS[(turn + index) % len(COLOURS)] for index in range(3))

    def at(*points: tuple[float, float]) -> list[tuple[float, float]]:
        return [(x * width, y * height) for x, y in points]

    picture = Image.new("RGB", size, "lightskyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle(at((0, 0.8), (1, 1)), fill=ground)
    draw.rectangle(at((0.15, 0.45), (0.5, 0.85)), fill=wall)
    draw.rectangle(at((0.22, 0.62), (0.3, 0.85)), fill="black")
    draw.polygon(at((0.1, 0.45), (0.32, 0.15), (0.55, 0.45)), fill=roof)
    draw.ellipse(at((0.72, 0.08), (0.9, 0.35)), fill="yellow")
    return picture


def number(value: int) -> Image.Image:
    """A number in black on white."""
    picture = Image.new("L", (256, 256), "white")
    font = ImageFont.load_default(110)
    ImageDraw.Draw(picture).text((128, 128), str(value), font=font, anchor="mm")
    return picture


def ways_to_save(picture: Image.Image) -> dict[str, tuple[Image.Image, dict[str, Any]]]:
    """For each file's name, the pixels and Pillow's options."""
    faded = picture.convert("RGBA")
    faded.putalpha(Image.linear_gradient("L").resize(picture.size))
    palette = picture.quantize(16)
    grey = picture.convert("L")
    deep = grey.convert("I").point(lambda level: level * 257).convert("I;16")
    animated = {"save_all": True, "append_images": [ImageOps.mirror(picture)]}

    def turned(orientation: int) -> dict[str, Any]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        return {"exif": exif}

    return {
        "alpha.png": (faded, {}),
        "grey-alpha.png": (faded.convert("LA"), {}),
        "palette.png": (palette, {"bits": 4}),
        "palette-alpha.png": (palette, {"transparency": 0}),
        "16-bit.png": (deep, {}),
        "1-bit.png": (picture.convert("1"), {}),
        "animated.png": (picture, animated),
        "turned.png": (picture, turned(8)),
        "baseline.jpg": (picture, {}),
        "progressive.jpg": (picture, {"progressive": True}),
        "grey.jpg": (grey, {}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
        **{f"turned-{value}.jpg": (picture, turned(value)) for value in (3, 5, 6)},
        "lossy.webp": (picture, {}),
        "turned.webp": (picture, {**animated, "lossless": True, **turned(6)}),
        "lossless.webp": (picture, {"lossless": True}),
        "alpha.webp": (faded, {"lossless": True}),
        "animated.webp": (picture, {**animated, "lossless": True}),
        "interlaced.gif": (palette, {"interlace": True}),
        "alpha.gif": (palette, {"transparency": 0}),
        "animated.gif": (picture, animated),
    }


def with_exif_last(png: bytes) -> bytes:
    """Move a PNG's EXIF chunk behind its pixels, where some editors put it."""
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4], "big")
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def as_shown(file: Path) -> Image.Image:
    """A file's first frame, upright and over white."""
    opened = ImageOps.exif_transpose(Image.open(file))
    if opened.mode == "I;16":
        # Pillow's own conversion clips 16 bits instead of scaling them.
        opened = opened.convert("I").point(lambda level: level / 257).convert("L")
    white = Image.new("RGBA", opened.size, "white")
    return Image.alpha_composite(white, opened.convert("RGBA")).convert("RGB")


def main() -> None:
    """Write all pictures."""
    for folder in ("numbers", "saved", "shown"):
        (IMAGES / folder).mkdir(parents=True, exist_ok=True)
    for turn, (name, size) in enumerate(SHAPES.items()):
        scene(size, turn).save(IMAGES / f"{name}.png", optimize=True)
    for value in NUMBERS:
        number(value).save(IMAGES / "numbers" / f"{value}.png", optimize=True)
    saved = IMAGES / "saved"
    for name, (pixels, options) in ways_to_save(scene((45, 27), 0)).items():
        pixels.save(saved / name, **options)
    (saved / "turned-late.png").write_bytes(with_exif_last((saved / "turned.png").read_bytes()))
    for file in saved.iterdir():
        as_shown(file).save(IMAGES / "shown" / f"{file.name}.png", optimize=True)


if __name__ == "__main__":
    main()
