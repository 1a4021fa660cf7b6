"""The library's own exceptions. A malformed call raises a plain ValueError or TypeError."""


class UnsupportedError(RuntimeError):
    """A backend cannot serve a well-formed call, on this device or with the packages installed."""


class MismatchError(RuntimeError):
    """``FP8DISPATCH_CHECK`` found a result that differs from the reference."""
