"""A secondary index over objects."""

from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

from policy.objects import Ref

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Index(Generic[Key, Value]):
    """Objects by a key that several may share."""

    def __init__(self) -> None:
        self._buckets: dict[Key, dict[Ref, Value]] = {}

    def __getitem__(self, key: Key) -> Collection[Value]:
        bucket = self._buckets.get(key)
        return bucket.values() if bucket else ()

    def keys(self) -> Collection[Key]:
        return self._buckets.keys()

    def file(self, keys: Iterable[Key], ref: Ref, value: Value | None) -> None:
        """File an object under each key, or with None take it out."""
        for key in keys:
            bucket = self._buckets.setdefault(key, {})
            if value is None:
                bucket.pop(ref, None)
            else:
                bucket[ref] = value
            if not bucket:
                del self._buckets[key]
