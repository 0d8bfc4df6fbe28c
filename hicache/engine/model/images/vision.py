"""A model's way from pixels to the rows that its language model reads in place of an image's placeholders."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hicache import InputError
from hicache.engine.model import forward
from hicache.engine.model.images.families import FAMILIES
from hicache.engine.model.images.image import Image

if TYPE_CHECKING:
    import PIL.Image

_CHANNELS = 3


class Vision:
    """Make it after a `Network` has taken `module`. `processor` is transformers' own for images."""

    def __init__(self, module: Any, processor: Any) -> None:
        config = module.config
        if config.model_type not in FAMILIES:
            raise InputError(f"its images are not supported; those of {', '.join(FAMILIES)} are")
        self.family = FAMILIES[config.model_type]
        self._module, self._processor = module, processor
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._token_bytes = levels * config.get_text_config().hidden_size * module.dtype.itemsize
        self._scale = processor.rescale_factor if processor.do_rescale else 1
        self._mean, self._std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        patches = [getattr(processor, name, None) for name in ("patch_size", "merge_size")]
        self._settings = json.dumps([config.model_type, patches, self._scale, self._mean, self._std])
        # The network has given its paged attention to every part of the module.
        getattr(module.model, self.family.encoder).set_attn_implementation("sdpa")
        module.get_decoder().register_forward_pre_hook(_put_images_in, with_kwargs=True)

    def read(self, source: "bytes | PIL.Image.Image") -> Image:
        """Safe from any thread. The pixels stay bytes until they are encoded, at a quarter of the memory."""
        import PIL.Image  # A run without images needs no Pillow.

        from hicache.engine.model.images.files import as_shown, decode

        if not isinstance(source, bytes | PIL.Image.Image):
            raise InputError(
                f"image is of type {type(source).__name__}; give a file's bytes, or Pillow's Image"
            )
        picture = decode(source) if isinstance(source, bytes) else as_shown(source)
        config = self._module.config
        # Gemma's crops of a long image would each be an image of their own.
        options = {} if self.family.has_grid else {"do_pan_and_scan": False}
        inputs = self._processor(
            picture, do_rescale=False, do_normalize=False, return_tensors="np", **options
        )
        if self.family.has_grid:
            rows, columns = (inputs["image_grid_thw"][0, 1:] // self._processor.merge_size).tolist()
        else:
            rows, columns = 1, config.mm_tokens_per_image
        pixels = np.ascontiguousarray(inputs["pixel_values"], np.uint8)
        digest = hashlib.sha256(json.dumps([self._settings, rows, columns, pixels.shape]).encode())
        digest.update(pixels.data)
        return Image(
            digest.hexdigest(),
            [config.image_token_id] * (rows * columns),
            pixels.nbytes + rows * columns * self._token_bytes,
            self._settings,
            torch.from_numpy(pixels),
            (rows, columns),
            self.family.attends_both_ways,
        )

    def check(self, images: Mapping[int, Image], prompt: NDArray[np.int32], max_step_tokens: int) -> None:
        """Raise `InputError` unless each image stands on placeholders of its own."""
        free_from = 0
        for at, image in images.items():
            count = len(image.tokens)
            if image._reader != self._settings:
                raise InputError(f"images[{at}] was read by another model; use this one's read_image")
            if at < free_from or not np.array_equal(prompt[at : at + count], image.tokens):
                raise InputError(
                    f"images[{at}] needs {count} placeholders of its own there; put its tokens in the prompt"
                )
            if image._attends_both_ways and count > max_step_tokens:
                raise InputError(
                    f"images[{at}] has {count} tokens, which one step must take, but the cache's "
                    f"max_step_tokens is {max_step_tokens}; raise it"
                )
            free_from = at + count

    def encode(self, image: Image) -> Tensor:
        """[levels, tokens, hidden]: the embeddings, and then what Qwen3-VL adds after its first layers."""
        module = self._module
        pixels = image._pixels.to(module.device)
        mean, std = (torch.tensor(x, device=module.device).view(-1, 1) for x in (self._mean, self._std))
        values = (pixels.view(len(pixels), _CHANNELS, -1).float() * self._scale - mean) / std
        inputs = {"pixel_values": values.view(pixels.shape).to(module.dtype)}
        if self.family.has_grid:
            patches = [side * self._processor.merge_size for side in image._grid]
            inputs["image_grid_thw"] = torch.tensor([[1, *patches]], device=module.device)
        output = module.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # A level is a tensor in some versions of transformers, and one for each image in others.
        parts = [level if isinstance(level, Tensor) else level[0] for level in levels]
        return torch.stack([part.reshape(len(image.tokens), -1) for part in parts])


def _put_images_in(
    _decoder: Any, arguments: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    if (images := forward.current().batch.images) is None:
        return None
    text = options["inputs_embeds"]
    embeddings, *deeper = images.features.to(text.dtype)
    options = options | {"inputs_embeds": text.index_copy(1, images.rows, embeddings[None])}
    if images.positions is not None:
        options["position_ids"] = images.positions[:, None]
    if deeper:
        is_image = torch.zeros_like(text[..., 0], dtype=torch.bool).index_fill_(1, images.rows, True)
        options |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
    return arguments, options
