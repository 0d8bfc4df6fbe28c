"""Finds a batch's padding, and whether the model computes a padded row as it does that row alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hicache.plugins.transformers.layers import PAGED, Layers, Tensors, joined

_PROBE_TOKENS = 12
_PROBE_PADDING = 21
# With these, attention depends on a token's column, but only further out than a probe can afford to go.
_SETTINGS_BY_COLUMN = ("attention_chunk_size", "attn_temperature_tuning", "log_scaling_n_floor")


def attention_mask(prompt: Tensor, given: Tensor | None, settings: Mapping[str, Any]) -> Tensor:
    """Without a mask, transformers takes the padding token for padding, unless it also ends a sequence."""
    if given is not None:
        return given
    pad = token_ids(settings, "pad_token_id")
    if not pad or pad & token_ids(settings, "eos_token_id"):
        return torch.ones_like(prompt)
    return (prompt != pad.pop()).long()


def token_ids(settings: Mapping[str, Any], name: str) -> set[int]:
    ids = settings.get(name)
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def mask_obstacle(prompt: Tensor, mask: Any) -> str | None:
    """Only padding on the left leaves a row as it is alone."""
    if not isinstance(mask, Tensor) or mask.shape != prompt.shape or ((mask != 0) & (mask != 1)).any():
        return "a mask that is not 0 or 1 for each token"
    mask = mask.bool()
    if not mask.any(dim=1).all():
        return "a row of padding alone"
    if not mask[:, -1].all():
        return "padding on the right"
    return "holes in the mask" if (mask[:, :-1] & ~mask[:, 1:]).any() else None


def ignores_padding(model: Any, layers: Layers, rows: int) -> bool:
    """Whether a row's state is the same alone, padded by `generate`, and continued beside another row.

    Some mixers mask their input only in a batch of several `rows`.
    """
    config = model.config.get_text_config(decoder=True)
    if any(getattr(config, name, None) for name in _SETTINGS_BY_COLUMN):
        return False
    # The ends of a vocabulary hold special tokens, a run of which can magnify rounding twentyfold.
    tokens = torch.linspace(config.vocab_size // 8, config.vocab_size // 2, _PROBE_TOKENS).long()
    try:
        return _probe(layers, tokens, rows, tolerance=1e-2 if model.dtype.itemsize > 2 else 0.1)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False  # The stock call may still work.


def _probe(layers: Layers, tokens: Tensor, rows: int, tolerance: float) -> bool:
    half = _PROBE_TOKENS // 2
    (alone,) = layers.extend([{}], [0], [tokens])
    (first_half,) = layers.extend([{}], [0], [tokens[:half]])
    second_half, beside = layers.extend([first_half, {}], [half, 0], [tokens[half:], tokens[:half]])

    wide = torch.cat([tokens[-1:].expand(_PROBE_PADDING), tokens]).repeat(rows, 1)
    mask = torch.ones_like(wide)
    mask[0, :_PROBE_PADDING] = 0
    padded = layers.forward(layers.empty(), wide, mask, [wide.shape[1]] * rows)[0]
    padded = {place: t[_PROBE_PADDING:] if place[1] in PAGED else t for place, t in padded.items()}

    pairs = ((padded, alone), (joined(first_half, second_half), alone), (beside, first_half))
    if not all(_is_close(found, expected, tolerance) for found, expected in pairs):
        return False
    if not layers.recurrent:
        return True
    # Rounding hides a small leak, such as a bias, from those comparisons, but not from this one.
    mask = torch.tensor([[0], [1]]).repeat(1, _PROBE_TOKENS)
    blank = layers.forward(layers.empty(), tokens.repeat(2, 1), mask, [_PROBE_TOKENS] * 2)[0]
    return not any(tensor.any() for place, tensor in blank.items() if place[1] not in PAGED)


def _is_close(found: Tensors, expected: Tensors, tolerance: float) -> bool:
    return all(
        (found[place].float() - tensor.float()).norm() <= tolerance * tensor.float().norm()
        for place, tensor in expected.items()
    )
