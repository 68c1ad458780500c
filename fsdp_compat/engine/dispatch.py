"""Two ways to keep a healthy job out of the wrappers: patches share one, or leave theirs out until it is needed."""

from collections.abc import Callable
from typing import Any


class Event:
    """A moment at which one wrapper calls the handlers of all the patches that are on, innermost patch first."""

    def __init__(self, on_change: Callable[[list[Any]], object] | None = None) -> None:
        """`on_change` gets the handlers that are new, after each change of the list."""
        self.handlers: list[Any] = []
        self._on_change = on_change

    def set_handlers(self, handlers: list[Any]) -> None:
        before, self.handlers = self.handlers, handlers
        if self._on_change and handlers != before:
            self._on_change([handler for handler in handlers if handler not in before])


class Demand:
    """Wrappers that name it are skipped until some model turns it on. It then stays on for the process."""

    def __init__(self) -> None:
        self.is_on = False
        self.when_turned_on: set[Callable[[], object]] = set()

    def turn_on(self) -> None:
        if not self.is_on:
            self.is_on = True
            for callback in self.when_turned_on:
                callback()
