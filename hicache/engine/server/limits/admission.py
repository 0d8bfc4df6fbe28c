"""The quotas that `--max-requests` sets: places in the queue, and memory for bodies, images and replies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hicache.engine import Logprob, Request
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.limits.quota import Claim, Client, Quota

BYTES_PER_REQUEST = 1 << 20
LEAST_BYTES = 256 << 20
# A small request is served even while its neighbours behind a proxy have used up their address's memory.
FREE_BYTES = 64 << 10

# Decoded and encoded, an image takes many times its file's size.
_IMAGE_FACTOR = 8

# What the Python objects take, roughly.
OUTPUT_BYTES = 400
_LOGPROB_BYTES = 400
_ALTERNATIVE_BYTES = 80
_ECHOED_TOKEN_BYTES = 24


class Admission:
    def __init__(self, max_requests: int) -> None:
        self.max_requests = max_requests
        self.open_requests = 0
        size_bytes = max(LEAST_BYTES, max_requests * BYTES_PER_REQUEST)
        self._places = Quota(max_requests, self._queue_is_full)
        self.bodies = Quota(size_bytes, self._too_many_bodies, free=FREE_BYTES)
        self.images = Quota(_IMAGE_FACTOR * size_bytes, self._too_many_images)
        self.replies = Quota(size_bytes, self._too_many_replies, free=FREE_BYTES)

    @contextmanager
    def admit(self, client: Client, choices: int) -> Iterator[None]:
        with self._places.claim(client) as places:
            # A request with more choices than any share runs on an idle server, and leaves the usual room.
            places.add(min(choices, self._places.largest_share))
            self.open_requests += choices
            try:
                yield
            finally:
                self.open_requests -= choices

    def reserve_echo(self, claim: Claim, requests: Sequence[Request]) -> None:
        """The size of an echo is known beforehand, so one that does not fit is never computed."""
        size_bytes = 0
        for request in requests:
            token_bytes = request.n * _ECHOED_TOKEN_BYTES
            if request.prompt_logprobs is not None:
                token_bytes += _LOGPROB_BYTES + request.prompt_logprobs * _ALTERNATIVE_BYTES
            size_bytes += len(request.prompt) * token_bytes
        if size_bytes > (most := self.replies.largest_share):
            message = (
                f"echo would take {_mib(size_bytes)}, and a client's replies may take {_mib(most)}; "
                "give fewer prompts, a smaller n or fewer logprobs, or raise --max-requests"
            )
            raise ApiError(400, message, "echo")
        claim.add(size_bytes)

    def _queue_is_full(self, wanted: int, share: int) -> ApiError:
        message = (
            f"the queue is full for this client, which would have {wanted} requests open and may have "
            f"{share}; all clients together stop at {self.max_requests} (--max-requests), so try again later"
        )
        return ApiError(429, message, code="queue_full")

    def _too_many_bodies(self, wanted: int, share: int) -> ApiError:
        message = (
            f"this client's open requests would take {_mib(wanted)}, and may take {_mib(share)}; "
            "send fewer at a time, or raise --max-requests"
        )
        return ApiError(429, message, code="memory_full")

    def _too_many_images(self, wanted: int, share: int) -> ApiError:
        message = (
            f"the images of this client's open requests would take {_mib(wanted)}, and may take "
            f"{_mib(share)}; send fewer or smaller ones at a time, or raise --max-requests"
        )
        return ApiError(429, message, code="memory_full")

    def _too_many_replies(self, wanted: int, share: int) -> ApiError:
        message = (
            f"this client's unsent replies would take {_mib(wanted)}, and may take {_mib(share)}; "
            "stream them and read as they come, ask for fewer logprobs, or raise --max-requests"
        )
        return ApiError(429, message, code="memory_full")


def image_bytes(requests: Sequence[Request]) -> int:
    """An image counts once, however often it stands in them."""
    images = {image for request in requests for image in (request.images or {}).values()}
    return sum(image.size_bytes for image in images)


def logprob_bytes(logprobs: Sequence[Logprob]) -> int:
    """Of log-probabilities that all have as many alternatives."""
    return len(logprobs) * (_LOGPROB_BYTES + len(logprobs[0].top) * _ALTERNATIVE_BYTES) if logprobs else 0


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.1f} MiB"
