"""Brings the rows of a batch from their hits to a common distance from their ends, in few forwards."""

from collections.abc import Sequence

from hicache.plugins.transformers.identity import Version
from hicache.plugins.transformers.layers import Layers
from hicache.plugins.transformers.row import Row

_SHORTEST_SHARE = 0.75  # Of the longest chunk of a forward, less a page. The others are filled up to it.


class Prefill:
    """It leaves the last `rest` tokens of every row to `generate`, which needs their logits."""

    def __init__(self, layers: Layers, version: Version, rows: Sequence[Row], page_size: int) -> None:
        self._layers, self._version, self._rows, self._page_size = layers, version, rows, page_size
        self._unchanged = True
        # No hit reaches into a row's last page, so none is wasted.
        self.rest = min((len(row.prompt) - 1) % page_size + 1 for row in rows)

    def run(self) -> None:
        """A row waits for an earlier one that computes a prefix of both, and then hits it."""
        later = list(self._rows)
        while later:
            waiting, later, leaders = later, [], []
            while waiting:
                leaders.append(waiting.pop(0))
                followers = leaders[-1].open(waiting)
                later += followers
                waiting = [row for row in waiting if row not in followers]
            while chunks := self._next_chunks(leaders):
                self._compute(chunks)

    def _next_chunks(self, rows: Sequence[Row]) -> dict[Row, int]:
        """The rows of the next forward, and how many tokens each computes."""
        counts = {row: count for row in rows if (count := self._next_count(row))}
        most = max(counts.values(), default=0)
        # Attention never sees the filling after a chunk, but recurrent state would take it in.
        least = most if self._layers.recurrent else most * _SHORTEST_SHARE - self._page_size
        return {row: count for row, count in counts.items() if count >= least}

    def _next_count(self, row: Row) -> int:
        left = len(row.prompt) - self.rest - row.done
        if not left or not self._layers.recurrent:
            return left
        if (stop := row.next_stop()) is not None:
            return stop - row.done
        # Whole pages and then powers of two make the chunks of many rows equal.
        return left // self._page_size * self._page_size or 1 << (left.bit_length() - 1)

    def _compute(self, counts: dict[Row, int]) -> None:
        chunks = [row.prompt[row.done : row.done + count] for row, count in counts.items()]
        computed = self._layers.extend([row.tensors for row in counts], [row.done for row in counts], chunks)
        self._unchanged = self._unchanged and self._version.holds(thorough=True)
        for row, chunk, tensors in zip(counts, chunks, computed, strict=True):
            row.append(chunk.tolist(), tensors)
            if self._unchanged:
                row.save()
            else:
                row.drop()
