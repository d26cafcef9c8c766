"""Reads image files from one folder per class, with or without train and test folders above."""

import io
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from otaflsim.core.errors import InputError
from otaflsim.data.limits import check_size
from otaflsim.data.readers.files import read_files
from otaflsim.data.source import Part, Parts, Stored

_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jfif": "JPEG",
    ".bmp": "BMP",
    ".gif": "GIF",
    ".pbm": "PPM",
    ".pgm": "PPM",
    ".ppm": "PPM",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
# Skipping these, as other files are skipped, would lose samples.
_UNREAD = (".avif", ".heic", ".heif", ".jp2", ".jxl")
PART_FOLDERS: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


def read_images(path: Path, size: int | None = None) -> Parts:
    """Read the images of a folder or archive in name order. The result is empty if there are none.

    The images stay grey if all of them are grey, and otherwise become RGB. With ``size``, each is
    scaled and cropped to a square of that many pixels a side.
    """
    files = read_files(path, lambda name: name.lower().endswith((*_FORMATS, *_UNREAD)))
    if not files:
        return {}
    members = list(files)
    part_of = _parts(members)
    x = _decode_all(files, size)
    y = np.array([member.parent.name for member in members])
    parts = np.array(part_of)
    return {part: Stored(x[parts == part], y[parts == part]) for part in dict.fromkeys(part_of)}


def _parts(members: list[PurePosixPath]) -> list[Part]:
    roots: dict[tuple[tuple[str, ...], bool], PurePosixPath] = {}
    parts: list[Part] = []
    for member in members:
        *above, label = ("", *member.parts[:-1])
        if not label:
            raise InputError(f"{member} is in no class folder; move it into one, or away")
        part = PART_FOLDERS.get(above[-1].lower())
        roots.setdefault((tuple(above[:-1] if part else above), part is None), member)
        parts.append(part or "train")
    if len(roots) > 1:
        first, second, *_ = roots.values()
        raise InputError(
            f"{first} and {second} are laid out differently; keep every image as class/image, or "
            "as train/class/image and test/class/image"
        )
    if {member.parent.name.lower() for member in members} <= PART_FOLDERS.keys():
        raise InputError(f"{members[0]} is in no class folder; keep it as train/class/image")
    return parts


def _decode_all(files: dict[PurePosixPath, bytes], size: int | None) -> np.ndarray:
    """Decode all image files into one array [m, channels, height, width]."""
    images: list[np.ndarray] = []
    first = next(iter(files))
    for member, content in files.items():
        image = decode(member, content, size)
        check_size((len(files), *image.shape), "set data.image_size, or use fewer images")
        if images and image.shape[1:] != images[0].shape[1:]:
            sizes = ["{2}×{1}".format(*each.shape) for each in (image, images[0])]
            raise InputError(f"{member} is {sizes[0]} but {first} {sizes[1]}; set data.image_size")
        if images and image.dtype != images[0].dtype:
            raise InputError(f"{member} and {first} differ in bit depth; save them alike")
        images.append(image)
    x = np.empty((len(images), *max(image.shape for image in images)), images[0].dtype)
    for row, image in zip(x, images, strict=True):
        row[:] = image
    return x


def decode(member: PurePosixPath, content: bytes, size: int | None) -> np.ndarray:
    """Decode one image file into an array [channels, height, width]."""
    if member.suffix.lower() in _UNREAD:
        raise InputError(f"{member} is of a format that is not read; save it as PNG")
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=list(_FORMATS.values()))
        # A camera's JPEG may carry its preview as a second frame.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise InputError(f"{member} has several frames; save one, or store them in an .npz")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = image.convert("F")  # more than 8 bits, which "L" would clip
        else:
            image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    except (OSError, SyntaxError):
        raise InputError(f"{member} is damaged, or no image; replace or remove it") from None
    if size is not None and image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
