"""The item of a CSV source."""

from collections.abc import Iterable


class CsvRow(dict[str, str]):
    """A record's text by column, with the `line` of the file at which it starts."""

    def __init__(self, cells: Iterable[tuple[str, str]] = (), line: int = 0, problem: str | None = None) -> None:
        super().__init__(cells)
        self.line = line
        self.problem = problem  # if it has one, its branch fails and no handler gets it
