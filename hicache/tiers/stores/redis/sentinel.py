"""Finds the primary through Sentinel. Each new link asks anew, so a renewed pool follows a failover."""

import math
import time
from contextlib import closing

from hicache.tiers.stores.redis.link import Link, RefusalError, SettingsError
from hicache.tiers.stores.redis.settings import Address, Settings

_SILENT_PAUSE_S = 10.0  # A Sentinel that timed out is passed over for this long.


class Sentinels:
    def __init__(self, settings: Settings, primary_name: str) -> None:
        self._settings = settings
        self._primary_name = primary_name
        self._addresses = list(settings.addresses)
        self._timed_out_at: dict[Address, float] = {}
        self._primary: Address | None = None

    def connect(self) -> Link:
        """While no Sentinel answers, the primary is taken to be where it last was."""
        try:
            self._primary = self._find_primary()
        except OSError:
            if not self._primary:
                raise
        return Link(self._primary, self._settings.login, self._settings.tls, self._settings.timeout_s)

    def ask_another_first(self) -> None:
        """One that is cut off from the others goes on naming the old primary."""
        self._addresses = self._addresses[1:] + self._addresses[:1]

    def _find_primary(self) -> Address:
        since = time.monotonic() - _SILENT_PAUSE_S
        awake = [at for at in self._addresses if self._timed_out_at.get(at, -math.inf) < since]
        errors: list[OSError] = []
        for address in awake or ([] if self._primary else self._addresses):
            try:
                return self._ask(address)
            except OSError as error:
                if isinstance(error, TimeoutError):
                    self._timed_out_at[address] = time.monotonic()
                errors.append(error)
        # Wrong settings are named only if every Sentinel says so.
        errors.sort(key=lambda error: isinstance(error, SettingsError))
        raise errors[0] if errors else TimeoutError("no Sentinel answers")

    def _ask(self, address: Address) -> Address:
        settings, name = self._settings, self._primary_name
        with closing(Link(address, settings.sentinel_login, settings.tls, settings.timeout_s)) as link:
            reply = link.ask(b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", name.encode())
        if isinstance(reply, RefusalError):
            hint = "give sentinel_password" if reply.code == "NOAUTH" else "is it a Sentinel?"
            raise SettingsError(f"{address} answers {str(reply).strip()!r} ({hint})")
        if not reply:
            raise SettingsError(f"the Sentinel at {address} watches no primary named {name!r}")
        return Address(reply[0].decode(), int(reply[1]))
