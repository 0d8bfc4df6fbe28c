"""One call of `generate`: its prefix read from pages, and what it computes copied into them.

The model runs on transformers' own cache throughout. Only tokens that were seen to go through the model, into
that very cache, are committed, and only while the model is as it was when the lease was taken.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hicache import CacheFullError, HiCache, Lease, RecurrentState, SlidingWindow
from hicache.plugins.transformers.identity import Version
from hicache.plugins.transformers.layers import CACHE_NAMES, Layers, states


class Turn:
    """`kept` is the cache to hand to the model. Nothing beyond `limit` tokens is committed."""

    def __init__(self, cache: HiCache, layers: Layers, lease: Lease, version: Version, limit: int) -> None:
        self._cache, self._layers, self._lease, self._limit = cache, layers, lease, limit
        self._version = version
        self._recurrent = lease.next_boundary is not None
        self._recording = True
        # What has been computed since the last commit.
        self._tokens: list[int] = []
        self._rows: dict[tuple[int, str], list[Tensor]] = {}
        self.kept = self._restore() if lease.length else layers.empty()

    def prefill(self, prompt: Tensor, *, whole: bool) -> None:
        """Stop at each boundary whose recurrent state is to be kept. With `whole`, compute all full pages."""
        done, page_size = self._lease.length, self._cache.page_size
        last = min(prompt.shape[1] - 1, self._limit) // page_size * page_size
        while self._recording and done < last:
            end = self._lease.next_boundary or last
            if not whole and (end > last or not self._recurrent):
                return
            end = min(end, last, done + self._cache.max_step_tokens)
            self._layers.advance(self.kept, prompt[:, :end], done)
            done = end

    @contextlib.contextmanager
    def recording(self, model: Any) -> Iterator[None]:
        watched = [layer for layer in self.kept.layers if hasattr(layer, "keys")]
        try:
            for layer in watched:
                layer.update = partial(self._update, self.kept.layers.index(layer), layer.update)
            with model.register_forward_hook(self, with_kwargs=True):
                yield
        finally:
            self._stop()
            for layer in watched:
                vars(layer).pop("update", None)

    def _update(
        self, index: int, update: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """A window's layer forgets old tokens at once, so they are taken on their way in."""
        if self._recording:
            for name, tensor in (("keys", keys), ("values", values)):
                self._rows.setdefault((index, name), []).append(tensor[0].transpose(0, 1).clone())
        return update(keys, values, *args, **kwargs)

    def __call__(self, _model: Any, _arguments: Any, inputs: dict[str, Any], _output: Any) -> None:
        """The hook that follows each forward."""
        if not self._recording or not any(inputs.get(name) is self.kept for name in CACHE_NAMES):
            return
        tokens, page_size = inputs.get("input_ids"), self._cache.page_size
        if tokens is None or self._cache.closed or not self._version.holds(thorough=False):
            self._stop()
            return
        self._tokens += tokens[0].tolist()
        if self._lease.length + len(self._tokens) > self._limit and self._recurrent:
            self._stop()
            return
        count = min(len(self._tokens), self._limit - self._lease.length) // page_size * page_size
        # Recurrent state is that of the last token, so it can be kept only on a boundary.
        if count and (count == len(self._tokens) or not self._recurrent):
            try:
                self._commit(count)
            except CacheFullError:
                self._stop()
        if self._lease.length + page_size > self._limit:
            self._stop()

    def _stop(self) -> None:
        self._recording = False
        self._rows.clear()

    def _commit(self, count: int) -> None:
        rows = {place: torch.cat(parts) for place, parts in self._rows.items()}
        state = {
            (i, name): t for i, layer in enumerate(self.kept.layers) for name, t in states(layer).items()
        }
        finite = [
            tensor.isfinite().all().to(self._cache.device) for tensor in (*rows.values(), *state.values())
        ]
        if any(len(tensor) != len(self._tokens) for tensor in rows.values()) or not torch.stack(finite).all():
            self._stop()
            return
        page_size, most = self._cache.page_size, self._cache.max_step_tokens
        if (self._recurrent and count > most) or not self._version.holds(thorough=True):
            self._stop()
            return
        for start in range(0, count, most):
            end = min(count, start + most)
            step = self._cache.prepare([self._lease], [end - start])
            for name, component, layer, buffers in self._buffers():
                for key, buffer in buffers.items():
                    if isinstance(component, RecurrentState):
                        buffer[step.rows] = state[layer, key].to(buffer.device)
                    else:
                        slots = step.tables(name)[layer].slots
                        new = rows[layer, key][start:end].to(buffer.device)
                        buffer[slots // page_size, slots % page_size] = new
            step.commit([self._tokens[start:end]])
        self._tokens = self._tokens[count:]
        self._rows = {place: [tensor[count:].clone()] for place, tensor in rows.items()}

    def _restore(self) -> Any:
        length, page_size = self._lease.length, self._cache.page_size
        step = self._cache.prepare([self._lease], [1], tentative=[self._lease])  # Only for its tables.
        tensors: dict[int, dict[str, Tensor]] = {}
        for name, component, layer, buffers in self._buffers():
            if isinstance(component, RecurrentState):
                found = {key: buffer[step.rows] for key, buffer in buffers.items()}
            else:
                table = step.tables(name)[layer]
                pages = table.pages[0, : (length - int(table.starts[0])) // page_size]
                wanted = component.window - 1 if isinstance(component, SlidingWindow) else length
                found = {key: buffer[pages].flatten(0, 1)[-wanted:] for key, buffer in buffers.items()}
            tensors.setdefault(layer, {}).update(found)
        step.commit([[]])
        return self._layers.restored(length, tensors)

    def _buffers(self) -> Iterator[tuple[str, Any, int, Any]]:
        for name, component in self._layers.components.items():
            for layer, buffers in self._cache.buffers(name).items():
                yield name, component, layer, buffers
