"""What replay and plan share: from flags to a trace, a model's shapes and the sizes of the tiers."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs

import torch
from typer import Argument, Context, Option

from hicache import FullAttention, InputError, ModelSpec
from hicache.bench.planning.bounds import ceiling_tokens
from hicache.bench.planning.simulation import Outcome, Tiers, simulate
from hicache.bench.reports import console as report
from hicache.bench.traces.reading import Trace, read_trace
from hicache.bench.workloads.multiturn import DEFAULT_MODEL
from hicache.engine.decoding.text import Codec
from hicache.engine.model.shapes import describe_model, load_tokenizer
from hicache.engine.options import Options
from hicache.layout import Layout
from hicache.sizes import count_blocks, format_bytes
from hicache.spec import Paged

TracePath = Annotated[Path, Argument(metavar="TRACE", help="A trace in Mooncake's format, or conversations.")]
BlockSize = Annotated[
    int | None, Option(metavar="N", help="Tokens to a hash id, and so to a page.", show_default="512")
]

_SCHEMES_WITH_OUR_EVICTION = ("disk", "disks", "shm")
_NO_MODEL = ModelSpec("no model", {"kv": FullAttention(layers=1, tensors={"kv": ((16,), torch.uint8)})})


@dataclass(frozen=True)
class Scenario:
    name: str
    trace: Trace
    layout: Layout
    options: Options

    @classmethod
    def load(
        cls, context: Context, path: Path, block_size: int | None, options: Options, copies: int = 1
    ) -> "Scenario":
        given = {"device_size": options.device_size, "host_size": options.host_size}
        for flag, value in (given | {"store": _size_of_store(options.stores)}).items():
            size = "0" if value is None else value.strip()
            if not options.model and size != "0" and not size.lower().endswith("tok"):
                raise InputError(
                    f"{flag} is {value!r}, and there is no --model to take shapes from; "
                    "name one, or give tokens, such as '1000000tok'"
                )
        source = context.get_parameter_source("page_size")
        page_size = options.page_size if source and source.name != "DEFAULT" else None
        trace = read_trace(
            path, lambda: Codec(load_tokenizer(options.model or DEFAULT_MODEL)), block_size, page_size
        ).times(copies)
        if not trace.distinct_pages:
            raise InputError(
                f"no request in {path} fills a page of {trace.page_size} tokens, so nothing could hit; "
                "check --block-size"
            )
        spec = describe_model(options.model, options.dtype) if options.model else _NO_MODEL
        scenario = cls(path.name, trace, Layout(spec, trace.page_size), options)
        report.say(
            f"{len(trace.arrivals):,} requests over {timedelta(seconds=round(trace.duration_s))}, with "
            f"{trace.input_tokens:,} input tokens and {trace.distinct_pages:,} distinct pages"
        )
        if options.model:
            state = f" and {format_bytes(spec.state_bytes)} a snapshot" if spec.state_bytes else ""
            report.say(f"{options.model} keeps {format_bytes(spec.token_bytes)} a token{state}")
        return scenario

    @property
    def page_blocks(self) -> int:
        """Blocks in one page of all paged components."""
        return sum(p.blocks for p in self.layout.components.values() if isinstance(p.component, Paged))

    def tiers(self, default_device_tokens: int, servers: int = 1) -> Tiers:
        """The sizes that the flags give. Without one, there is no host tier and no store."""
        options, layout = self.options, self.layout
        device_size = options.device_size or f"{default_device_tokens + layout.page_size}tok"
        sizes = count_blocks(layout, device_size=device_size, host_size=options.host_size or 0)
        try:
            store = count_blocks(layout, device_size=device_size, host_size=_size_of_store(options.stores))
        except InputError as error:
            raise InputError(str(error).replace("host_size", "store", 1)) from None
        is_pool = len(options.stores) == 1 and options.stores[0].startswith("shm://")
        return Tiers(sizes.device_blocks, sizes.host_blocks, store.host_blocks, servers, is_pool)

    def run(self, tiers: Tiers, **overrides: Any) -> Outcome:
        names = ("write_policy", "prefetch_policy", "eviction_policy")
        policies = {name: value for name in names if (value := getattr(self.options, name)) is not None}
        scheme, is_url, _ = "".join(self.options.stores[-1:]).strip().partition("://")
        lru_store = bool(is_url) and scheme not in _SCHEMES_WITH_OUR_EVICTION
        return simulate(self.trace, self.layout.spec, tiers, lru_store=lru_store, **policies | overrides)

    def size(self, blocks: int) -> dict[str, int | None]:
        """A tier's size, in the units that the model gives it."""
        return {
            "tokens": blocks // self.page_blocks * self.layout.page_size if self.page_blocks else None,
            "bytes": blocks * self.layout.block_bytes if self.options.model else None,
        }

    def summary(self, tiers: Tiers) -> dict[str, Any]:
        trace = self.trace
        return {
            "trace": self.name,
            "model": self.options.model,
            "requests": len(trace.arrivals),
            "duration_s": trace.duration_s,
            "prompt_tokens": trace.input_tokens,
            "page_size": trace.page_size,
            "working_set_tokens": trace.distinct_pages * trace.page_size,
            "sizes": {tier: self.size(getattr(tiers, f"{tier}_blocks")) for tier in report.TIERS},
            "ceiling": self.rate(ceiling_tokens(trace)),
        }

    def rate(self, hit_tokens: int) -> float:
        return hit_tokens / max(1, self.trace.input_tokens)

    def warn_of_cuts(self, outcome: Outcome) -> None:
        if outcome.cut_requests:
            report.say(
                f"{outcome.cut_requests:,} requests exceed the device tier, and keep only their first pages"
            )


def format_size(size: dict[str, Any]) -> str:
    return f"{size['tokens']:,} tokens" if size["bytes"] is None else format_bytes(size["bytes"])


def _size_of_store(stores: list[str]) -> str:
    """No store is opened, so only a size counts. Of a chain it is the last one's, which gets every page."""
    if not stores:
        return "0"
    if "://" not in (value := stores[-1]):
        return value.strip()
    if sizes := parse_qs(value.partition("?")[2]).get("size"):
        return sizes[-1]
    raise InputError(
        "store is a URL without a size, and a replay opens no store; give a size, such as '1TiB'"
    )
