"""Three tools for a made-up shop. Each returns a number that a model can't know without calling it.

The tools' docstrings are shown to the model as their descriptions.
"""

from zlib import crc32


def price(item: str) -> int:
    """The price of an item.

    Args:
        item: Its name.
    """
    return _number("price", item)


def stock(item: str) -> int:
    """The stock of an item.

    Args:
        item: Its name.
    """
    return _number("stock", item)


def weight(item: str) -> int:
    """The weight of an item.

    Args:
        item: Its name.
    """
    return _number("weight", item)


def _number(kind: str, item: str) -> int:
    """Return a fixed but arbitrary three-digit number for the item. Case and a leading "the" are ignored."""
    return 100 + crc32(f"{kind} {item.lower().removeprefix('the ')}".encode()) % 900
