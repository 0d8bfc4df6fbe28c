"""Where top-k and top-p cut a row of probabilities off, found without sorting the vocabulary.

A small top-k ranks only its own few weights. Otherwise the cutoff is selected by radix: weights that are not
negative are ordered as their bits are, so three histograms of ten bits each find it. Their sums are whole
numbers, so the order in which a device adds them up makes no difference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_RANKED = 1024
_DIGIT_BITS = 10
_SHIFTS = (20, 10, 0)  # The bits of a float32 from 0 to 1 fit in 30.
_UNIT = 2.0**52  # The mass of a whole row.


def least_weights(weights: Tensor, top_k: Tensor, top_p: Tensor, top_ks: Sequence[int]) -> Tensor:
    """Each row's smallest weight among its `top_k`, of the fewest that have `top_p` of their mass.

    `top_k`, `top_p` and the result are columns. `top_ks` repeats `top_k` on the host.
    """
    if (width := max(top_ks)) <= _MOST_RANKED:
        ranked = weights.topk(width).values
        kept = ranked * (torch.arange(width, device=weights.device) < top_k)
        mass = kept.cumsum(-1, dtype=torch.float64)
        return ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True))
    weights = weights.nan_to_num(0.0)
    bits, masses = weights.view(torch.int32).long(), (weights * _UNIT).long()
    total = masses.sum(-1, keepdim=True)
    if min(top_ks) < weights.shape[1]:
        # Weights that tie with the last of the top k count only as far as they fit.
        last = _select(bits, torch.ones_like(bits), top_k)
        above = weights > last
        ties = top_k - above.sum(-1, keepdim=True)
        total = (masses * above).sum(-1, keepdim=True) + ties * (last * _UNIT).long()
    return _select(bits, masses, (top_p * total).ceil().long().clamp(min=1))


def _select(bits: Tensor, amounts: Tensor, needed: Tensor) -> Tensor:
    """Each row's largest weight such that it and the larger ones have the needed amount."""
    found, digit_values = torch.zeros_like(needed), 1 << _DIGIT_BITS
    for shift in _SHIFTS:
        digits = (bits >> shift) & (digit_values - 1)
        histogram = amounts.new_zeros(len(bits), digit_values).scatter_add_(1, digits, amounts)
        above = histogram.sum(-1, keepdim=True) - histogram.cumsum(-1)
        digit = (above >= needed).sum(-1, keepdim=True)
        found |= digit << shift
        if shift:
            needed, amounts = needed - above.gather(1, digit), amounts * (digits == digit)
    return found.int().view(torch.float32)
