"""The names that a request may give as its `model`: the base model's, and those of the adapters.

All that asks the adapters' folder runs on a worker, since a disk can be slow.
"""

from pathlib import PurePath
from typing import TYPE_CHECKING

from hicache import InputError
from hicache.engine import Adapter, Engine
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.limits.workers import LARGE_BYTES

if TYPE_CHECKING:
    from hicache.engine import Adapters

_MOST_REMEMBERED = 1 << 15


class ServedModels:
    def __init__(self, base_name: str, engine: Engine, adapters: "Adapters | None") -> None:
        self._base_name, self._engine, self._adapters = base_name, engine, adapters
        self._opened: set[str] = set()

    @property
    def has_adapters(self) -> bool:
        return self._adapters is not None

    def is_base(self, name: str | None) -> bool:
        return name in (None, self._base_name, PurePath(self._base_name).name)

    def name_in_reply(self, name: str | None) -> str:
        return self._base_name if name is None or self.is_base(name) else name

    def adapter_names(self) -> list[str]:
        return [name for name in self._adapters.names() if not self._is_taken(name)] if self._adapters else []

    def check(self, name: str | None) -> None:
        if name is None or self.is_base(name):
            return
        if not self._adapters or self._is_taken(name) or name not in self._adapters:
            others = " and the adapters in /v1/models" if self._adapters else ""
            message = f"model is {name[:128]!r}, but this server has only {self._base_name!r}{others}"
            raise ApiError(404, message, "model", "model_not_found")

    def open(self, name: str) -> tuple[Adapter, int]:
        """An adapter, and the most tokens of prompt and reply under it."""
        self.check(name)
        assert self._adapters
        try:
            adapter = self._adapters.open(name)
            max_length = self._engine.max_length_with(adapter)
        except InputError as error:
            self._opened.discard(name)
            raise ApiError(400, str(error), "model") from None
        if len(self._opened) >= _MOST_REMEMBERED:
            self._opened.clear()
        self._opened.add(name)
        return adapter, max_length

    def work_bytes(self, name: str) -> int:
        """The first use of an adapter reads it whole, and small work must not wait for that."""
        return LARGE_BYTES + 1 if self._adapters and name not in self._opened else 0

    def _is_taken(self, name: str) -> bool:
        """Anthropic's API and sglang-router use these for the base model, and no name may mean two things."""
        return self.is_base(name) or name == "unknown" or name.startswith("claude-")
