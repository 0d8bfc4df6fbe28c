"""Single requests to a bucket, sent by obstore. Each blocks its thread for a bounded time, without the GIL.

Every failure is an `OSError` of our own wording. The server's own words may repeat a session token.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import obstore
from numpy.typing import NDArray
from obstore.exceptions import BaseError
from obstore.store import S3Store

from hicache.tiers.stores.s3.account import Account, Credentials, SettingsError
from hicache.tiers.stores.s3.settings import Settings

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Config, S3Credential

Body: TypeAlias = NDArray[np.uint8]

NAMES_AT_ONCE = 1000
"""The most that S3 lists or deletes in one request."""

_LONGEST_READ_S = 120.0  # This ends a reply that trickles, long after its caller has left.
_BAD_KEYS = "check the credentials"
_BAD_REGION = "give the bucket's own as ?region=NAME"
_WAYS_OUT = {
    "AuthorizationHeaderMalformed": _BAD_REGION,
    "ExpiredToken": _BAD_KEYS,
    "IllegalLocationConstraintException": _BAD_REGION,
    "InvalidAccessKeyId": _BAD_KEYS,
    "InvalidBucketName": "check the bucket's name",
    "InvalidToken": _BAD_KEYS,
    "InvalidTokenId": _BAD_KEYS,
    "NoSuchBucket": "create the bucket, or check its name and the endpoint",
    "RequestTimeTooSkewed": "set this machine's clock",
    "SignatureDoesNotMatch": _BAD_KEYS,
}


class Entry(NamedTuple):
    name: str
    size_bytes: int
    written_s: float


class RefusalError(OSError):
    """The server is there and knows the keys, and did not do what was asked."""

    def __init__(self, status: int, code: str) -> None:
        super().__init__(f"the server answers {status} {code}".rstrip())
        self.status = status


class Bucket:
    """Safe from several threads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._account = Account(settings)
        self._lock = threading.Lock()
        self._credentials: Credentials | None = None
        self._clients: dict[float | None, S3Store] = {}

    def sign_in(self) -> None:
        with self._client():
            pass

    def has(self, name: str) -> bool:
        """Asks for one byte. That costs what a HEAD does, whose failure has no body to tell its cause."""
        try:
            with self._client() as client:
                obstore.get(client, name, options={"range": (0, 1)}).bytes()
        except RefusalError as refusal:
            # An empty object, for which the answer is 416, is no page and should be written over.
            if refusal.status not in (404, 416):
                raise
            return False
        return True

    def get(self, name: str, most_bytes: int) -> Body | int | None:
        """The object if it is no longer than this, or else its size, or None if it is missing."""
        try:
            with self._client() as client:
                reply = obstore.get(client, name)
                if (stored_bytes := reply.meta["size"]) > most_bytes:
                    return stored_bytes
                body = np.frombuffer(memoryview(reply.bytes()), np.uint8)
        except RefusalError as refusal:
            if refusal.status != 404:
                raise
            return None
        if len(body) != stored_bytes:
            raise ConnectionError(f"the server sent {len(body)} of an object's {stored_bytes} bytes")
        return body

    def put(self, name: str, body: Body, limit_s: float) -> None:
        with self._client(limit_s) as client:
            # An upload in parts is billed for each, and one that is cut off stays in the bucket unseen.
            obstore.put(client, name, body.data, use_multipart=False)

    def delete(self, names: list[str], limit_s: float) -> None:
        with self._client(limit_s) as client:
            obstore.delete(client, names)

    def list_after(self, folder: str, last: str | None, limit_s: float) -> list[Entry]:
        """The next objects in a folder, at any depth. There are none only at its end."""
        with self._client(limit_s) as client:
            entries = next(obstore.list(client, folder, offset=last, chunk_size=NAMES_AT_ONCE), [])
        return [Entry(entry["path"], entry["size"], entry["last_modified"].timestamp()) for entry in entries]

    def list_folders(self, folder: str, limit_s: float) -> list[str]:
        """Those right below a folder."""
        with self._client(limit_s) as client:
            return [f"{name}/" for name in obstore.list_with_delimiter(client, folder)["common_prefixes"]]

    def close(self) -> None:
        """A client's connections end with the last request that uses it."""
        self._clients = {}

    @contextmanager
    def _client(self, limit_s: float | None = None) -> Iterator[S3Store]:
        """A client whose requests may take `limit_s` in all, or else may not fall silent."""
        credentials = self._account.credentials()
        with self._lock:
            if credentials != self._credentials:
                self._credentials, self._clients = credentials, {}
            if (client := self._clients.get(limit_s)) is None:
                client = self._clients[limit_s] = self._new_client(credentials, limit_s)
        try:
            yield client
        except (BaseError, OSError, ValueError) as error:
            failure = _reworded(str(error))
            if _BAD_KEYS in str(failure):
                self._account.look_again()
            raise failure from None

    def _new_client(self, credentials: Credentials, limit_s: float | None) -> S3Store:
        account, timeout = self._account, timedelta(seconds=self._settings.timeout_s)
        is_encrypted = account.endpoint.startswith("https:")
        # Of obstore's two names for the endpoint, this one wins over those in the environment.
        config: S3Config = {"aws_endpoint_url_s3": account.endpoint, "region": account.region}
        if is_encrypted:
            config["unsigned_payload"] = True  # TLS guards the body, so its SHA-256 would only cost time.
        options: ClientConfig = {
            "allow_http": not is_encrypted,
            "connect_timeout": timeout / 2,
            "timeout": timedelta(seconds=limit_s)
            if limit_s
            else timeout + timedelta(seconds=_LONGEST_READ_S),
        }
        if not limit_s:
            options["read_timeout"] = timeout / 2
        if is_encrypted and account.authorities:
            options["root_certificate"] = account.authorities
        retries: RetryConfig = {
            "max_retries": 2,
            "retry_timeout": timeout * 0.75,
            "backoff": {"init_backoff": timedelta(seconds=0.02), "max_backoff": timedelta(seconds=0.2)},
        }
        keys: S3Credential = {
            "access_key_id": credentials.key_id,
            "secret_access_key": credentials.secret,
            "token": credentials.token,
            "expires_at": None,
        }
        try:
            return S3Store(
                self._settings.bucket,
                config=config,
                client_options=options,
                retry_config=retries,
                # Keys that are given as options would be mixed with a session token from the environment.
                credential_provider=lambda: keys,
            )
        except (BaseError, ValueError):
            raise SettingsError(
                "the client rejects its settings; check AWS_CA_BUNDLE's file and the other AWS_* variables"
            ) from None


def _reworded(message: str) -> OSError:
    """obstore gives the status and S3's code only within its message."""
    status = re.search(r"status code: (\d{3})", message)
    found = re.search(r"(?:<Code>|\(code: )(\w{1,64})", message)
    code = found[1] if found else ""
    if code in _WAYS_OUT:
        return SettingsError(f"the server answers {code}; {_WAYS_OUT[code]}")
    if status:
        return RefusalError(int(status[1]), code)
    if code:  # The reply to a deletion is a success that lists the failures.
        return RefusalError(403 if code == "AccessDenied" else 500, code)
    if "redirect without LOCATION" in message:
        return SettingsError(f"the bucket is in another region; {_BAD_REGION}")
    if "TimedOut" in message:
        return TimeoutError("the server did not answer in time")
    if "InvalidCertificate" in message:
        return SettingsError("the server's certificate is not trusted; name its authority in AWS_CA_BUNDLE")
    if "InvalidContentType" in message:
        return SettingsError("the server does not speak TLS; start the endpoint with http://")
    cause = re.search(r'kind: \w+,\s+message: "([\w ]+)"|"(dns error)"', message)
    return ConnectionError(f"the request failed: {cause[1] or cause[2]}" if cause else "the request failed")
