"""A request's hold on its pages."""

from dataclasses import replace
from typing import Self

from hicache.errors import CacheFullError, ClosedError, InputError
from hicache.spec import require_count
from hicache.tree.admission import ROOM_LATER, ROOM_NOW, Admission, Claim
from hicache.tree.hit import Hit, to_hit


class Lease:
    """Made by `lease()` or `fork()`. A running lease is never revoked, and closing one is always safe."""

    __slots__ = ("_admission", "_claim", "_hit")

    def __init__(self, admission: Admission, claim: Claim) -> None:
        self._admission = admission
        self._claim = claim
        self._hit: Hit | None = None

    @property
    def ready(self) -> bool:
        """Whether the hit is settled, and the lease can join a step. It changes in `poll()`."""
        return self._claim.stage == "running"

    @property
    def hit(self) -> Hit:
        if self._claim.found is None:
            raise InputError("this lease has no hit yet; call wait(), or poll() until it is ready")
        if self._hit is None:
            self._hit = to_hit(self._claim.found, self._claim.miss_reason, self._admission.page_size)
        return self._hit

    @property
    def length(self) -> int:
        """How many tokens have state. The next step computes from here."""
        return self._admission.tree.length(self._open_id())

    @property
    def next_boundary(self) -> int | None:
        """Where to end a chunk or a draft, so that recurrent state can be kept. `None` without such state."""
        return self._admission.tree.next_boundary(self._open_id())

    @property
    def blocked(self) -> bool:
        """Whether it waits for other leases to give up room, rather than for a transfer."""
        return self._admission.blocked(self._claim)

    def blocks(self, component: str) -> list[int]:
        """For an engine that copies to and from the top tier itself.

        If paged, the blocks of its last pages, up to those that an open step reserved. If recurrent, the
        cached snapshot at `length`, or none: it is not pinned, so order its copy before the next call.
        """
        return self._admission.tree.blocks(running_id(self, self._admission), component)

    def keep_from(self, position: int) -> None:
        """Keep no boundary before `position`: for an engine that commits pages whose windows it has freed."""
        require_count("position", position, 0)
        page = min(-(-position // self._admission.page_size), 2**31 - 1)
        self._admission.tree.keep_from(running_id(self, self._admission), page)

    def wait(self) -> None:
        """Poll until the lease is ready. Raises `CacheFullError` if other leases hold the room."""
        self._open_id()
        if self._claim.stage == "suspended":
            raise InputError("this lease is suspended; call resume() first")
        if not self._admission.wait(self._claim):
            raise CacheFullError(
                "other leases hold the device blocks or the last of max_running places that this one "
                "needs; suspend or close one, and wait again"
            )

    def fork(self) -> "Lease":
        """A ready lease of the same length. It shares the full pages, and has a copy of the rest."""
        admission, tree = self._admission, self._admission.tree
        self._require_between_steps("fork")
        parent = running_id(self, admission)
        if tree.spoiled(parent):
            raise InputError("this lease's recurrent state ran ahead of its tokens; suspend and resume it")
        child = 0

        def attempt() -> int:
            nonlocal child
            room, child = tree.fork(parent)
            return room

        room = attempt()
        if room != ROOM_NOW and not (room == ROOM_LATER and admission.make_room(attempt)):
            raise CacheFullError(
                "a fork needs a page and one of max_running places, and other leases hold them; "
                "suspend or close one"
            )
        claim = replace(self._claim, id=child, limit=0)
        admission.claims[child] = claim
        admission.traffic.send()
        return Lease(admission, claim)

    def suspend(self) -> None:
        """Give up the device memory. What was committed stays cached, as far as there is room."""
        self._require_between_steps("suspend")
        self._admission.withdraw(self._claim)
        self._claim.limit = self._admission.tree.suspend(self._claim.id)
        self._claim.stage = "suspended"
        self._admission.traffic.send()

    def resume(self) -> None:
        """Get back what is still cached. Once it is ready, compute on from `length`."""
        self._open_id()
        if self._claim.stage == "suspended":
            self._admission.admit(self._claim)

    def close(self) -> None:
        admission, claim = self._admission, self._claim
        if claim.stage == "closed":
            return
        claim.stage = "closed"
        del admission.claims[claim.id]
        admission.withdraw(claim)
        admission.tree.close(claim.id, admission.clock())
        admission.traffic.send()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_id(self) -> int:
        if self._claim.stage == "closed":
            self._admission.traffic.require_open()
            raise ClosedError("this lease is closed; take a new one")
        return self._claim.id

    def _require_between_steps(self, action: str) -> None:
        if self._admission.tree.in_step(self._open_id()):
            raise InputError(f"cannot {action} a lease in the middle of a step; commit the step first")


def running_id(lease: Lease, admission: Admission) -> int:
    """The tree's id of a lease that can compute in this cache."""
    if not isinstance(lease, Lease) or lease._admission is not admission:
        raise InputError(f"{lease!r} is not a lease of this cache; take one with lease()")
    if lease._claim.stage != "running":
        lease._open_id()
        raise InputError(f"a lease is {lease._claim.stage}, not ready; resume() it if need be, and wait()")
    return lease._claim.id
