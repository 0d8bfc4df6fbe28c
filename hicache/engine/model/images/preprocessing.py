"""From an image to its placeholders, its digest and the input of one model's encoder, with no weights."""

import hashlib
import json
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from hicache import InputError
from hicache.engine.model.images.families import FAMILIES
from hicache.engine.model.images.files import as_shown, decode
from hicache.engine.model.images.image import Image

_CHANNELS = 3


class Preprocessor:
    """`config` is the model's, and `processor` is transformers' own for its images."""

    def __init__(self, config: Any, processor: Any, dtype: torch.dtype) -> None:
        if config.model_type not in FAMILIES:
            raise InputError(f"its images are not supported; those of {', '.join(FAMILIES)} are")
        self.family = FAMILIES[config.model_type]
        self._config, self._processor = config, processor
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._token_bytes = levels * config.get_text_config().hidden_size * dtype.itemsize
        self._scale = processor.rescale_factor if processor.do_rescale else 1
        self._mean = processor.image_mean if processor.do_normalize else 0
        self._std = processor.image_std if processor.do_normalize else 1
        patches = [getattr(processor, name, None) for name in ("patch_size", "merge_size")]
        self.settings = json.dumps([config.model_type, patches, self._scale, self._mean, self._std])
        """All that changes the encoder's input and does not show in the resized pixels."""

    def read(self, source: bytes | PIL.Image.Image) -> Image:
        """Safe from any thread. The pixels stay bytes until they are encoded, at a quarter of the memory."""
        if not isinstance(source, bytes | PIL.Image.Image):
            raise InputError(
                f"image is of type {type(source).__name__}; give a file's bytes, or Pillow's Image"
            )
        picture = decode(source) if isinstance(source, bytes) else as_shown(source)
        # Gemma's crops of a long image would each be an image of their own.
        options = {} if self.family.has_grid else {"do_pan_and_scan": False}
        inputs = self._processor(
            picture, do_rescale=False, do_normalize=False, return_tensors="np", **options
        )
        if self.family.has_grid:
            rows, columns = (inputs["image_grid_thw"][0, 1:] // self._processor.merge_size).tolist()
        else:
            rows, columns = 1, self._config.mm_tokens_per_image
        pixels = np.ascontiguousarray(inputs["pixel_values"], np.uint8)
        digest = hashlib.sha256(json.dumps([self.settings, rows, columns, pixels.shape]).encode())
        digest.update(pixels.data)
        return Image(
            digest.hexdigest(),
            [self._config.image_token_id] * (rows * columns),
            pixels.nbytes + rows * columns * self._token_bytes,
            self.settings,
            torch.from_numpy(pixels),
            (rows, columns),
            self.family.attends_both_ways,
        )

    def inputs(self, image: Image, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """The encoder's arguments."""
        pixels = image._pixels.to(device)
        mean, std = (torch.tensor(x, device=device).view(-1, 1) for x in (self._mean, self._std))
        values = (pixels.view(len(pixels), _CHANNELS, -1).float() * self._scale - mean) / std
        inputs = {"pixel_values": values.view(pixels.shape).to(dtype)}
        if self.family.has_grid:
            patches = [side * self._processor.merge_size for side in image._grid]
            inputs["image_grid_thw"] = torch.tensor([[1, *patches]], device=device)
        return inputs
