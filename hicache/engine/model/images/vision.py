"""A model's way from pixels to the rows that its language model reads in place of an image's placeholders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hicache import HiCache, InputError
from hicache.engine.execution.tuning import Tuning
from hicache.engine.model import forward
from hicache.engine.model.images.image import Image
from hicache.engine.model.images.preprocessing import Preprocessor
from hicache.engine.model.images.steps import ImageSteps


class Vision:
    """Make it after a `Network` has taken `module`. `processor` is transformers' own for images."""

    def __init__(self, module: Any, processor: Any) -> None:
        self.preprocessor = Preprocessor(module.config, processor, module.dtype)
        self.family, self._module = self.preprocessor.family, module
        # The network has given its paged attention to every part of the module.
        getattr(module.model, self.family.encoder).set_attn_implementation("sdpa")
        module.get_decoder().register_forward_pre_hook(_put_images_in, with_kwargs=True)

    def steps_on(self, cache: HiCache, tuning: Tuning) -> ImageSteps:
        """One engine's part."""
        return ImageSteps(self, cache, tuning)

    def check(self, images: Mapping[int, Image], prompt: NDArray[np.int32], max_step_tokens: int) -> None:
        """Raise `InputError` unless each image stands on placeholders of its own."""
        free_from = 0
        for at, image in images.items():
            count = len(image.tokens)
            if image._settings != self.preprocessor.settings:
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
        inputs = self.preprocessor.inputs(image, module.device, module.dtype)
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
