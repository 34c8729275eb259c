"""Describe the results of a benchmark's repeated runs as a range."""

from collections.abc import Iterable


def span(values: Iterable[float], digits: int) -> str:
    """Return the smallest and the largest value, or one number if they are the same to so many digits."""
    ordered = sorted(values)
    smallest = f"{ordered[0]:.{digits}f}"
    largest = f"{ordered[-1]:.{digits}f}"
    return smallest if smallest == largest else f"{smallest} to {largest}"
