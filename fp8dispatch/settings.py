"""The environment variables that steer a call."""

import os

from fp8dispatch.private import raw_environ, raw_environ_key

BACKEND = "FP8DISPATCH_BACKEND"
CHECK = "FP8DISPATCH_CHECK"

# Their raw values are part of a plan's key, so a change takes effect at the next eager call.
RAW_BACKEND = raw_environ_key(BACKEND)
RAW_CHECK = raw_environ_key(CHECK)


def environment() -> tuple[object, object]:
    """The raw values of both, for a key."""
    return raw_environ.get(RAW_BACKEND), raw_environ.get(RAW_CHECK)


def forced_backend(argument: str | None) -> str | None:
    """The backend that the argument or else the environment names, or None for the automatic choice."""
    name = (argument or "").strip().lower() or os.environ.get(BACKEND, "").strip().lower()
    return None if name in ("", "auto") else name


def checking() -> bool:
    """Whether every call is to be compared with the reference."""
    value = os.environ.get(CHECK, "").strip().lower()
    if value in ("", "0", "false", "no", "off"):
        return False
    if value in ("1", "true", "yes", "on"):
        return True
    raise ValueError(f"{CHECK} is {value!r}; set it to 1 or 0")
