"""The host's side of division.cuh."""


def inverses(**divisors: int) -> dict[str, int]:
    """The field `NAME_inverse` for each. Its product with twice a dividend holds the quotient from bit 64."""
    return {f"{name}_inverse": 2**63 // divisor + 1 for name, divisor in divisors.items()}
