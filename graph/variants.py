"""How every cache of a function's or a graph's variants is kept within its limit."""

from collections.abc import Hashable
from typing import Any, TypeVar

Variant = TypeVar("Variant")


def remember(cache: dict[Any, Variant], key: Hashable, variant: Variant, limit: int) -> Variant:
    """Make this the latest entry, and drop the oldest beyond the limit.

    It takes no lock. The worst that a race between threads can do is lose an entry.
    """
    cache.pop(key, None)
    cache[key] = variant
    if len(cache) > limit:
        for oldest in list(cache)[:-limit]:
            cache.pop(oldest, None)
    return variant
