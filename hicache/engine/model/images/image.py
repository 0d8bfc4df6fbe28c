"""An image that is ready for one model, and the images of one prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class Image:
    """From `Model.read_image`. Any number of requests can share one, and it is then encoded once."""

    digest: str
    """Of the resized pixels and of how they are scaled, which is all that the encoder sees."""
    tokens: list[int] = field(repr=False)
    """The placeholders that stand for it in a prompt."""
    size_bytes: int
    """Of host memory, once it has been encoded."""
    _settings: str = field(repr=False)
    """Of the preprocessor that read it."""
    _pixels: Tensor = field(repr=False)
    """Bytes, in the encoder's layout."""
    _grid: tuple[int, int]
    """The rows and columns of its tokens."""
    _attends_both_ways: bool = field(repr=False)
    _features: tuple[str, Tensor] | None = field(default=None, repr=False)
    """The identity of the weights that last encoded it, and their result, which stays on the host."""


def told_apart(prompt: Sequence[int], images: Mapping[int, Image] | None) -> Sequence[int]:
    """A prompt in which each image begins with a negative id of its own, for what compares only tokens.

    That id has 28 bits of the digest, which is enough for statistics and not for a key.
    """
    if not images:
        return prompt
    tokens = list(prompt)
    for at, image in images.items():
        tokens[at] = -1 - int(image.digest[:7], 16)
    return tokens


def overlapping(images: Mapping[int, Image], start: int, end: int) -> Iterator[tuple[int, Image]]:
    """Those that have a token from `start` up to `end`, each with its position."""
    return ((at, image) for at, image in images.items() if at < end and start < at + len(image.tokens))


def outside_images(images: Mapping[int, Image], start: int, end: int, *, may_grow: bool) -> int:
    """Where a chunk from `start` can end, near `end`, without cutting an image that attends both ways.

    It stops before such an image. If it begins with the image, it takes all of it or nothing.
    """
    for at, image in overlapping(images, end - 1, end):
        if image._attends_both_ways and end < at + len(image.tokens):
            return at + len(image.tokens) if may_grow and at <= start else max(at, start)
    return end
