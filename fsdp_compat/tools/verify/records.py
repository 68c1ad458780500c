"""What the ranks of one run write down, and how it is read back. It goes to disk at once, since a rank may crash."""

import contextlib
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_compat.tools.verify.sketches import Sketch, joined

# In the order in which they happen in a step. Step 0 has the weights at the start, and "edited" has them as the
# next step begins. "used" has them after the forward pass, and only in the unsharded run.
KINDS = ("batch", "used", "loss", "backward", "gradient", "weight", "edited", "buffer", "output", "scores", "saved")


class Point(NamedTuple):
    step: int
    kind: str
    name: str


Measures = dict[Point, Sketch]


class Writer:
    def __init__(self, folder: str, rank: int) -> None:
        self._path = Path(folder, f"rank{rank}.record")

    def write(self, topic: str, entries: dict[Any, Any]) -> None:
        """A key that the topic has already takes the new value."""
        with self._path.open("ab") as file:
            pickle.dump((topic, entries), file)


class Record:
    def __init__(self, folder: str, ranks: int) -> None:
        """With no folder it is empty."""
        self._ranks = [_read(Path(folder, f"rank{rank}.record")) if folder else {} for rank in range(ranks)]

    def of_rank(self, rank: int, topic: str) -> dict[Any, Any]:
        return self._ranks[rank].get(topic, {})

    def of_ranks(self, topic: str, key: Any) -> list[Any]:
        return [topics[topic][key] for topics in self._ranks if key in topics.get(topic, {})]

    def merged(self, topic: str) -> dict[Any, Any]:
        """Where ranks differ, the lowest counts."""
        entries: dict[Any, Any] = {}
        for topics in self._ranks:
            entries |= {key: value for key, value in topics.get(topic, {}).items() if key not in entries}
        return entries

    def measures(self) -> Measures:
        return {point: joined(self.of_ranks("measures", point)) for point in self.merged("measures")}


def _read(path: Path) -> dict[str, dict[Any, Any]]:
    topics: dict[str, dict[Any, Any]] = {}
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            topic, entries = pickle.load(file)
            topics.setdefault(topic, {}).update(entries)
    return topics
