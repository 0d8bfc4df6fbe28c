"""A trace in memory. Whatever its source, a request is a list of page numbers, and equal numbers mean equal
prefixes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from hicache import InputError

Pages = NDArray[np.int32]

_COPY_SPREAD_S = 60.0
_MAX_COPIED_PAGES = 2**28  # A GiB of page numbers.


@dataclass(frozen=True, slots=True)
class Arrival:
    time_s: float
    input_tokens: int
    output_tokens: int
    pages: Pages
    """The full pages of the prompt, then those that the reply fills, if the trace has them."""
    session: Hashable
    recomputed_tokens: int = 0
    """The end of the prompt that a server computes whatever is cached, since it needs the logits."""

    @property
    def max_hit(self) -> int:
        return max(0, self.input_tokens - self.recomputed_tokens)


@dataclass(frozen=True)
class Trace:
    arrivals: Sequence[Arrival]
    """In order of time. Ties keep the file's order."""
    page_size: int
    distinct_pages: int
    notes: Sequence[str] = ()
    """How the file was read: what it was taken for, then each thing that was assumed or left out."""

    @property
    def input_tokens(self) -> int:
        return sum(arrival.input_tokens for arrival in self.arrivals)

    @property
    def duration_s(self) -> float:
        return self.arrivals[-1].time_s - self.arrivals[0].time_s

    @property
    def longest_tokens(self) -> int:
        return max(max(a.input_tokens, len(a.pages) * self.page_size) for a in self.arrivals)

    def times(self, copies: int) -> "Trace":
        """So many copies side by side, with no prefix or session in common.

        Their starts are spread over a minute. In lockstep, round-robin would give each its own servers.
        """
        most = 1 + _MAX_COPIED_PAGES // max(1, sum(len(arrival.pages) for arrival in self.arrivals))
        if copies > most:
            raise InputError(f"--copies is {copies}, too many of this trace to hold; give at most {most:,}")
        arrivals = list(self.arrivals)
        for copy in range(1, copies):
            delay_s, first = _COPY_SPREAD_S * copy / copies, copy * self.distinct_pages
            for a in self.arrivals:
                session = None if a.session is None else (copy, a.session)
                arrivals.append(replace(a, time_s=a.time_s + delay_s, pages=a.pages + first, session=session))
        arrivals.sort(key=lambda arrival: arrival.time_s)
        return replace(self, arrivals=arrivals, distinct_pages=copies * self.distinct_pages)


class PageNumbers:
    """Numbers each distinct prefix, so that equal blocks after different prefixes stay apart."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self._numbers: defaultdict[tuple[int, Hashable], int] = defaultdict(count().__next__)
        self._roots: defaultdict[Hashable, int] = defaultdict(count(-1, -1).__next__)

    def extend(self, pages: Sequence[int] | Pages, contents: Iterable[Hashable], scope: Hashable) -> Pages:
        """`pages`, and a new one for each of `contents`. Prompts of different scopes share no page."""
        page, numbers = int(pages[-1]) if len(pages) else self._roots[scope], self._numbers
        new = np.array([page := numbers[page, content] for content in contents], np.int32)
        return np.concatenate([pages, new]) if len(pages) else new

    def of_ids(
        self, ids: Sequence[Hashable], block_size: int, scope: Hashable = None, known: Pages | None = None
    ) -> Pages:
        """The full pages that blocks make. `known` are the first of them, if the caller has those."""
        each, pages = self.page_size // block_size, () if known is None else known
        rest = ids[len(pages) * each :]
        return self.extend(pages, rest if each == 1 else zip(*[iter(rest)] * each, strict=False), scope)

    def of_tokens(self, tokens: Sequence[int], scope: Hashable, after: Sequence[int] | Pages = ()) -> Pages:
        data, size = np.array(tokens, np.int32).tobytes(), 4 * self.page_size
        return self.extend(after, (data[end - size : end] for end in range(size, len(data) + 1, size)), scope)

    def trace(self, arrivals: Iterable[Arrival], notes: Iterable[str]) -> Trace:
        in_order = sorted(arrivals, key=lambda arrival: arrival.time_s)
        return Trace(in_order, self.page_size, len(self._numbers), list(notes))
