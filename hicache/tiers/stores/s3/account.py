"""Where the bucket is and which keys sign for it, found by botocore as the AWS command line finds them.

No error from here quotes a source of credentials, since what that printed or replied may hold a secret.
"""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from hicache.errors import InputError
from hicache.tiers.stores.s3.settings import Settings, check_endpoint, check_region

# These name a profile, a variable or a file, and nothing that is in one.
_SAFE_TO_QUOTE = (
    exceptions.ConfigParseError,
    exceptions.InfiniteLoopConfigError,
    exceptions.InvalidConfigError,
    exceptions.InvalidRegionError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    FileNotFoundError,
)
_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError)


class SettingsError(OSError):
    """What no retry will mend. The message gives the way out."""


class Credentials(NamedTuple):
    key_id: str
    secret: str
    token: str | None


class Account:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._source: Any = None
        try:
            session = self._new_session()
            # botocore itself reads only AWS_DEFAULT_REGION.
            region = settings.region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            self.region = check_region(region or "us-east-1")
            self.endpoint = settings.endpoint or _configured_endpoint(session, self.region)
            bundle = session.get_config_variable("ca_bundle")
            self.authorities = Path(bundle).expanduser().read_bytes() if bundle else None
        except (exceptions.BotoCoreError, OSError) as error:
            raise SettingsError(f"{error}; check the AWS_* variables and the files in ~/.aws") from None

    def credentials(self) -> Credentials:
        """Those that expire are renewed ahead of time, so this may wait for the network."""
        try:
            with self._lock:
                source = self._source = self._source or self._find_source()
            found = source and Credentials(*source.get_frozen_credentials()[:3])
        except Exception as error:
            raise _without_secrets(error) from None
        if not found:
            raise SettingsError(
                "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a profile, "
                "or give the machine or container a role"
            )
        # The client panics at a header that holds a line break.
        if not all(part.isascii() and part.isprintable() for part in found if part):
            raise SettingsError("the credentials hold a line break or another odd character; remove it")
        return Credentials(*found)

    def look_again(self) -> None:
        """After the server has rejected the keys, since a file of them may have been rewritten."""
        self._source = None

    def _new_session(self) -> Any:
        session = botocore.session.Session(profile=self._settings.profile)
        timeout_s = self._settings.timeout_s
        limits = Config(connect_timeout=timeout_s, read_timeout=timeout_s, retries={"max_attempts": 1})
        session.set_default_client_config(limits)
        return session

    def _find_source(self) -> Any:
        session = self._new_session()
        session.set_config_variable("region", self.region)
        return session.get_credentials()


def _configured_endpoint(session: Any, region: str) -> str:
    """That of the environment or the profile, or else the region's own."""
    try:
        client = session.create_client("s3", region, config=Config(signature_version=UNSIGNED))
    except ValueError:
        raise InputError(
            "the S3 endpoint in AWS_ENDPOINT_URL or the profile is malformed; give https://HOST[:PORT]"
        ) from None
    return check_endpoint(client.meta.endpoint_url)


def _without_secrets(error: Exception) -> OSError:
    if isinstance(error, _SAFE_TO_QUOTE):
        return SettingsError(f"{error}; check the AWS_* variables and the files in ~/.aws")
    reason, may_pass = type(error).__name__, isinstance(error, _UNREACHABLE)
    if isinstance(error, exceptions.ClientError):
        reason = error.response.get("Error", {}).get("Code", reason)
        may_pass = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 or "Throttl" in reason
    elif isinstance(error, exceptions.CredentialRetrievalError):
        may_pass = error.kwargs["provider"] == "container-role"
    message = f"its credentials could not be fetched ({reason})"
    if may_pass:
        return ConnectionError(message)
    return SettingsError(f"{message}; `aws sts get-caller-identity` shows the cause")
