"""Wraps what a script's `train` is given, so that timing needs no change to the script."""

from collections.abc import Callable
from typing import Any


class Proxy:
    """Passes for `real` in every way, except for the methods that it is given."""

    def __init__(self, real: Any, **methods: Callable) -> None:
        vars(self).update(methods, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._real)
