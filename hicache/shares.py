"""The cap on a tenant, as memory and the stores both take it. See docs/tenants.md."""

from hicache.errors import InputError

_LEAST_SHARE = 0.001


def checked_share(name: str, share: object) -> float:
    """Returns 0 for None, which is no cap."""
    if share is None:
        return 0.0
    if isinstance(share, bool) or not isinstance(share, int | float) or not _LEAST_SHARE <= share <= 1:
        raise InputError(
            f"{name} is {share!r}; give a fraction from {_LEAST_SHARE} to 1, such as 0.25 for a quarter"
        )
    return float(share)
