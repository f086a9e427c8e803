"""A record's keys and values, which remember what has been read from them."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from stillhouse.errors import BadRecord


@lru_cache(maxsize=8)  # most records have the keys of the one before
def _plain_names(keys: tuple[Any, ...]) -> list[str]:
    return [str(key).strip().lower() for key in keys]


class Fields(dict[str, Any]):
    """Keys are in lower case, and a missing value is None.

    Taking a value marks its key as read, so that the reader can name the keys that no parser looked at.
    """

    __slots__ = ("decimal_comma", "read", "repeated")

    def __init__(self, keys: Iterable[Any] = (), values: Collection[Any] = (), decimal_comma: bool = False) -> None:
        names = _plain_names(tuple(keys))
        super().__init__(zip(names, values, strict=False))
        self.decimal_comma = decimal_comma  # whether the file is known to write 1.234 as 1,234
        self.read: set[str] = set()
        self.repeated: Collection[str] = ()  # keys that were given two different values
        if len(self) < len(values):
            self._settle_repeats(zip(names, values, strict=False))

    def _settle_repeats(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """A key gets the first of its values that is not missing."""
        given = [(name, value) for name, value in pairs if value is not None]
        self.update(first := dict(reversed(given)))
        self.repeated = {name for name, value in given if value != first[name]}

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return dict.get(self, name, default)

    def items(self) -> Any:
        """Marks every key, because we cannot follow the values from here."""
        self.read.update(self)
        return super().items()

    def unread(self) -> list[str]:
        """The keys that have a value which nothing has taken."""
        return [name for name, value in dict.items(self) if name not in self.read and value is not None]

    def require_one_value_each(self) -> None:
        """Refuses a repeated key, if it was read."""
        if self.repeated and (repeated := self.read.intersection(self.repeated)):
            raise BadRecord(f"{min(repeated)!r:.60} appears twice, with different values; rename or remove one")
