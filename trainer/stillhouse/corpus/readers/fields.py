"""A record's keys and values, which remember what has been read from them."""

from collections.abc import Iterable
from typing import Any

from stillhouse.errors import BadRecord


class Fields(dict[str, Any]):
    """Keys are in lower case, and a missing value is None.

    Taking a value marks its key as read, so that the reader can name the keys that no parser looked at.
    """

    __slots__ = ("decimal_comma", "read", "repeated")

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = (), decimal_comma: bool = False) -> None:
        self.decimal_comma = decimal_comma  # whether the file is known to write 1.234 as 1,234
        self.read: set[str] = set()
        self.repeated: set[str] = set()  # keys that were given two different values
        for written, value in pairs:
            name = str(written).strip().lower()
            earlier = dict.get(self, name)
            if earlier is None:
                self[name] = value
            elif value is not None and value != earlier:
                self.repeated.add(name)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        """Marks every key, because we cannot follow the values from here."""
        self.read.update(self)
        return super().items()

    def unread(self) -> list[str]:
        """The keys that have a value which nothing has taken."""
        return [name for name, value in super().items() if name not in self.read and value is not None]

    def require_one_value_each(self) -> None:
        """Refuses a repeated key, if it was read."""
        if repeated := self.repeated & self.read:
            raise BadRecord(f"{min(repeated)!r:.60} appears twice, with different values; rename or remove one")
