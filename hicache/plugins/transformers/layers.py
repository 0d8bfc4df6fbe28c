"""transformers' own cache, described as components and filled from their bytes.

All contact with the fields of its layers is here. What a model keeps is learnt from one forward.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from hicache import FullAttention, InputError, RecurrentState, SlidingWindow

Place: TypeAlias = tuple[int, str]
"""A layer, and the name of one of its tensors."""
Tensors: TypeAlias = dict[Place, Tensor]
"""One sequence's state: keys and values as `[tokens, heads, dim]`, and recurrent state as `[1, *shape]`."""

PAGED = ("keys", "values")
CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_KNOWN_LAYERS = (
    *("DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_STATES = ("conv_states", "recurrent_states")
_PROBE_TOKENS = 12


class Layers:
    """Raises `InputError` for a model that would go on wrongly from a restored cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._forward_options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_positions = "position_ids" in parameters
        self.argument = next((name for name in CACHE_NAMES if name in parameters), "")
        if not self.argument or model.config.is_encoder_decoder:
            raise InputError("it is not a decoder with a cache")
        if self.argument == "cache_params":
            raise InputError(
                "its generate computes the whole prompt again after a cache; upgrade transformers"
            )
        if any(hasattr(module, "rope_deltas") for module in model.modules()):
            raise InputError("it keeps positions outside its cache; load it with AutoModelForCausalLM")
        tokens = torch.arange(3, 3 + _PROBE_TOKENS, device=model.device)[None]
        with torch.no_grad():
            self._template = model(tokens[:, : _PROBE_TOKENS // 2], use_cache=True)[self.argument]
        kinds = {type(layer).__name__ for layer in getattr(self._template, "layers", ())}
        if type(self._template) is not transformers.DynamicCache or kinds - set(_KNOWN_LAYERS):
            raise InputError(f"its cache is a {type(self._template).__name__} of {', '.join(sorted(kinds))}")
        self.components = _describe(self._template)
        self.recurrent = any(isinstance(c, RecurrentState) for c in self.components.values())
        self._outline = _outline(self.empty())
        self._require_continuation(tokens)

    def have_changed(self) -> bool:
        """Whether the model has since lost or gained a layer, or got another window."""
        return _outline(self.empty()) != self._outline

    def empty(self) -> Any:
        return transformers.DynamicCache(config=self._model.config.get_text_config(decoder=True))

    def restored(self, length: int, rows: Sequence[Tensors]) -> Any:
        """A cache with a copy of each row, padded on the left to `length`. A row may be empty."""
        if not length:
            return self.empty()
        cache = copy.deepcopy(self._template)
        cache.reorder_cache(torch.zeros(len(rows), dtype=torch.int64))
        for index, layer in enumerate(cache.layers):
            for name in PAGED if getattr(layer, "keys", None) is not None else ():
                columns = min(length, layer.sliding_window - 1) if layer.is_sliding else length
                parts = [row.get((index, name)) for row in rows]
                setattr(layer, name, _padded(getattr(layer, name), parts, columns))
            for name, state in states(layer).items():
                for number, row in enumerate(rows):
                    state[number] = row[index, name][0] if row else 0
            if getattr(layer, "cumulative_length", 0):
                layer.cumulative_length = length
            if getattr(layer, "cumulative_length_linear", 0):
                layer.cumulative_length_linear.fill_(length)
        return cache

    @torch.no_grad()
    def advance(self, cache: Any, tokens: Tensor, start: int) -> Tensor:
        """Compute `tokens[:, start:]` into a cache that holds those before, and return the last logits."""
        inputs = {"input_ids": tokens[:, start:], self.argument: cache, **self._forward_options}
        positions = torch.arange(start, tokens.shape[1], device=tokens.device)[None]
        logits: Tensor = self._model(**inputs, position_ids=positions, use_cache=True).logits
        return logits[0, -1].float()

    def extend(
        self, rows: Sequence[Tensors], lengths: Sequence[int], chunks: Sequence[Tensor]
    ) -> list[Tensors]:
        """Compute a chunk after each of `rows`, and return its keys and values and the state after it.

        Short chunks are filled up on the right, so with recurrent state all must be of one length.
        """
        past, width = max(lengths), max(len(chunk) for chunk in chunks)
        tokens = torch.stack([torch.cat([chunk, chunk[-1:].expand(width - len(chunk))]) for chunk in chunks])
        mask = torch.arange(past + width) >= past - torch.tensor(lengths)[:, None]
        return self.forward(self.restored(past, rows), tokens, mask.long(), [len(chunk) for chunk in chunks])

    @torch.no_grad()
    def forward(self, cache: Any, tokens: Tensor, mask: Tensor, counts: Sequence[int]) -> list[Tensors]:
        """Call the model as `generate` does, and return what each row's first `counts` tokens add."""
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if self._takes_positions:
            positions = (mask.cumsum(dim=1)[:, -tokens.shape[1] :] - 1).clamp(min=0)
            # The filling stays at its row's last position, since the model may have none beyond it.
            inputs["position_ids"] = positions.minimum(positions.gather(1, torch.tensor(counts)[:, None] - 1))
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        paged: dict[Place, Tensor] = {}
        with tapped(cache, paged.__setitem__):
            self._model(**inputs, **{self.argument: cache}, **self._forward_options, use_cache=True)
        return [of_row(paged, row, 0, count) | row_state(cache, row) for row, count in enumerate(counts)]

    def _require_continuation(self, tokens: Tensor) -> None:
        def logits_after(change: Callable[[str, Tensor], object]) -> Tensor:
            cache = copy.deepcopy(self._template)
            for layer in cache.layers:
                for name, state in states(layer).items():
                    change(name, state)
            return self.advance(cache, tokens, _PROBE_TOKENS // 2)

        whole, continued = self.advance(self.empty(), tokens, 0), logits_after(lambda *_: None)
        # In 16 bits, rounding hides a lost state from this comparison, but not from the next.
        if not (continued - whole).norm() <= whole.norm() * (1e-2 if self._model.dtype.itemsize > 2 else 0.3):
            raise InputError("it gives other logits when it continues from its own cache")
        for kind in {name for layer in self._template.layers for name in states(layer)}:
            changed = logits_after(lambda name, state, kind=kind: state.add_(name == kind))  # type: ignore[misc]
            if torch.equal(changed, continued):
                raise InputError(f"it drops its {kind} when it continues by several tokens")


def states(layer: Any) -> dict[str, Tensor]:
    """A layer's recurrent state, as `[batch, *shape]` tensors that it updates in place."""
    return {
        f"{kind}.{index}": state
        for kind in _STATES
        for index, state in getattr(layer, kind, {}).items()
        if state is not None
    }


def row_state(cache: Any, row: int) -> Tensors:
    """Views of one row's recurrent state, which the next forward overwrites."""
    return {
        (index, name): state[row : row + 1]
        for index, layer in enumerate(cache.layers)
        for name, state in states(layer).items()
    }


def of_row(paged: Mapping[Place, Tensor], row: int, start: int, end: int) -> Tensors:
    """Some of one row's tokens, from keys and values as `tapped` gives them."""
    return {place: tensor[row, :, start:end].transpose(0, 1) for place, tensor in paged.items()}


def joined(earlier: Tensors, later: Tensors) -> Tensors:
    """The keys and values of both, and the later recurrent state."""
    return {
        place: torch.cat([earlier[place].to(t.device), t]) if earlier and place[1] in PAGED else t
        for place, t in later.items()
    }


@contextlib.contextmanager
def tapped(cache: Any, take: Callable[[Place, Tensor], None]) -> Iterator[None]:
    """Give `take` all new keys and values, as `[batch, heads, tokens, dim]`.

    A window's layer forgets old tokens at once, so they are taken on their way in.
    """

    def update(index: int, stock: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        take((index, "keys"), keys)
        take((index, "values"), values)
        return stock(keys, values, *args, **kwargs)

    watched = {index: layer for index, layer in enumerate(cache.layers) if hasattr(layer, "keys")}
    try:
        for index, layer in watched.items():
            layer.update = partial(update, index, layer.update)
        yield
    finally:
        for layer in watched.values():
            vars(layer).pop("update", None)


def _padded(like: Tensor, rows: Sequence[Tensor | None], columns: int) -> Tensor:
    """The last tokens of each row. Padding is zero, since a masked NaN would still spread."""
    batch = like.new_empty(len(rows), like.shape[1], columns, like.shape[3])
    for target, row in zip(batch, rows, strict=True):
        padding = columns if row is None else max(0, columns - len(row))
        target[:, :padding] = 0
        if row is not None:
            target[:, padding:] = row[-columns:].transpose(0, 1)
    return batch


def _outline(cache: Any) -> list[tuple[type, int | None]]:
    return [(type(layer), getattr(layer, "sliding_window", None)) for layer in cache.layers]


def _describe(cache: Any) -> dict[str, FullAttention | SlidingWindow | RecurrentState]:
    kinds: dict[tuple[str, int, tuple[Any, ...]], list[int]] = {}
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            pair = {"keys": layer.keys, "values": layer.values}
            shapes = tuple((name, ((t.shape[1], t.shape[3]), t.dtype)) for name, t in pair.items())
            window = layer.sliding_window if layer.is_sliding else 0
            kinds.setdefault(("window" if window else "kv", window, shapes), []).append(index)
        if state := tuple((name, (tuple(t.shape[1:]), t.dtype)) for name, t in states(layer).items()):
            kinds.setdefault(("state", 0, state), []).append(index)
    components: dict[str, FullAttention | SlidingWindow | RecurrentState] = {}
    for (kind, window, tensors), layers in kinds.items():
        fields: dict[str, Any] = {"layers": layers, "tensors": dict(tensors)}
        components[f"{kind}{layers[0]}"] = (
            SlidingWindow(window=window, **fields)
            if window
            else (FullAttention if kind == "kv" else RecurrentState)(**fields)
        )
    return components
