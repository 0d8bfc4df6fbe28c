"""The families whose images are served, and how each writes and attends to one."""

from typing import NamedTuple


class Family(NamedTuple):
    processor: str
    """transformers' class. It resizes with Pillow, so keys do not depend on whether torchvision is there."""
    encoder: str
    """Its attribute in the model."""
    opening: str
    closing: str
    """The text around an image's placeholders."""
    trims_text: bool = False
    """Whether its chat template strips the text next to an image."""
    attends_both_ways: bool = False
    """Whether, in the language model, an image's tokens read its later ones too."""
    has_grid: bool = False
    """Whether an image keeps its proportions, and its tokens have a row and a column as their position."""


_GEMMA = Family(
    "Gemma3ImageProcessorPil",
    "vision_tower",
    "\n\n<start_of_image>",
    "<end_of_image>\n\n",
    trims_text=True,
    attends_both_ways=True,
)
_QWEN = Family("Qwen2VLImageProcessorPil", "visual", "<|vision_start|>", "<|vision_end|>", has_grid=True)

FAMILIES = {
    "gemma3": _GEMMA,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
"""By transformers' model type."""
