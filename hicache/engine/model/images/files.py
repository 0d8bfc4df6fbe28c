"""From the bytes of an image file to the pixels that a viewer would show, within limits."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps

from hicache import InputError

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 1 << 25
MAX_ASPECT_RATIO = 200

# Pillow knows dozens more, of which some start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decode(data: bytes) -> PIL.Image.Image:
    """An animation gives its first frame. The size is checked before any pixel is decoded."""
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"image has {len(data):,} bytes; give at most {MAX_IMAGE_BYTES:,}")
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        return as_shown(picture)
    except InputError:
        raise
    except PIL.UnidentifiedImageError:
        raise InputError("image is no PNG, JPEG, WebP or GIF file; convert it to one of those") from None
    except PIL.Image.DecompressionBombError:
        raise InputError(f"image has far more than {MAX_IMAGE_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise InputError(f"image is damaged ({str(error)[:100]}); send the whole file") from None


def as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    width, height = picture.size
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise InputError(
            f"image has {width:,} by {height:,} pixels; give from 1 to {MAX_IMAGE_PIXELS:,} in all"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"image has {width:,} by {height:,} pixels; crop it until no side is more than "
            f"{MAX_ASPECT_RATIO} times the other"
        )
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, which leaves it nearly all white.
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
