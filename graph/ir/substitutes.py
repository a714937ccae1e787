"""What a loaded graph returns in the place of objects whose classes it does not have."""

from __future__ import annotations

from typing import Any


class Record:
    """In the place of a dataclass or another object: it has the same attributes."""

    __slots__ = ("_class_name", "_values")

    def __init__(self, class_name: str, values: dict[str, Any]) -> None:
        self._class_name, self._values = class_name, values

    def __getattr__(self, name: str) -> Any:
        return _attribute(self, name)

    def __repr__(self) -> str:
        return _shown(self)


class NamedItems(tuple[Any, ...]):
    """In the place of a named tuple."""

    def __init__(self, class_name: str, values: dict[str, Any]) -> None:
        self._class_name, self._values, self._fields = class_name, values, tuple(values)

    def __new__(cls, class_name: str, values: dict[str, Any]) -> NamedItems:
        return super().__new__(cls, values.values())

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._class_name, self._values

    def __getattr__(self, name: str) -> Any:
        return _attribute(self, name)

    def _asdict(self) -> dict[str, Any]:
        return dict(self._values)

    def __repr__(self) -> str:
        return _shown(self)


class Fields(dict[Any, Any]):
    """In the place of a dict with attributes. As in a Hugging Face output, positions work too."""

    def __init__(self, items: Any = (), values: Any = ()) -> None:
        super().__init__(items)
        self._values = dict(values)

    def __getattr__(self, name: str) -> Any:
        return _attribute(self, name)

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (type(key) is int and key not in self)
        return self.to_tuple()[key] if by_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def _attribute(holder: Any, name: str) -> Any:
    if name == "_values" or name.startswith("__") or name not in holder._values:
        raise AttributeError(f"This result has no attribute {name!r}.")
    return holder._values[name]


def _shown(holder: Any) -> str:
    values = ", ".join(f"{name}={value!r}" for name, value in holder._values.items())
    return f"{holder._class_name}({values})"
