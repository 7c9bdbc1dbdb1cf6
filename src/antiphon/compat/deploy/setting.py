"""One setting, which knows where it was written so that a fault can be blamed on that line."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from antiphon.compat.deploy.keys import REFUSED, as_flag, nearest
from antiphon.protocol.errors import LoadError

_LIKENESS = 0.55


class Key(str):
    """A name, and where it was written."""

    where: str

    @classmethod
    def of(cls, name: object, where: str) -> "Key":
        if not isinstance(name, Key):
            name = cls(name)
            name.where = where
        return name

    def fault(self, problem: str) -> LoadError:
        """A flag is its own place."""
        is_flag = self.where == as_flag(self)
        return LoadError(f"{self.where if is_flag else f'{self.where}: `{self}`'} {problem.rstrip('.')}.")

    def check(self, names: Iterable[str]) -> None:
        if self not in (names := set(names)):
            if self in REFUSED:
                raise self.fault(f"is not supported: {REFUSED[self]}")
            meant = nearest(self, names, _LIKENESS)
            raise self.fault("is not a known key" + (f"; the nearest is `{meant}`" if meant else ""))

    def entries(self, value: Any) -> dict["Key", Any]:
        """Of this key's value."""
        if not isinstance(value, Mapping | None):
            raise self.fault("must hold keys and their values")
        return {Key.of(name, self.where): each for name, each in (value or {}).items()}


class Setting(NamedTuple):
    stage: int | None  # None if it is for them all
    key: Key
    value: Any
