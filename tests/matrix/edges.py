"""The releases at the edges of the patches' ranges, from edges.txt."""

from dataclasses import dataclass

from stacks import PINS, ROOT


@dataclass(frozen=True)
class Edge:
    """A stack with some of its pins replaced. The first of them is the release at the edge."""

    stack: str
    changes: tuple[str, ...]
    patch_ids: tuple[str, ...]

    @property
    def name(self) -> str:
        return "+".join([self.stack, *self.changes]).replace("==", "-")

    @property
    def pins(self) -> list[str]:
        kept = [
            pin for pin in PINS[self.stack] if not pin.startswith("trl")
        ]  # it demands recent releases of the others
        return list({pin.partition("==")[0]: pin for pin in [*kept, *self.changes]}.values())

    @property
    def release(self) -> tuple[str, str]:
        package, _, version = self.changes[0].partition("==")
        return package, version


def _read() -> list[Edge]:
    rows = [
        line.partition("#")[0].split() for line in (ROOT / "tests" / "matrix" / "edges.txt").read_text().splitlines()
    ]
    return [Edge(row[0], tuple(row[1].split(",")), tuple(row[2:])) for row in rows if row]


EDGES = _read()
