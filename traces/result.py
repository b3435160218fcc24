"""Result: what `run` returns. It is the record, with a method for each view."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from npusim.base.errors import unknown, whole
from npusim.base.files import PathLike
from npusim.base.markup import preformatted

from .comparison import comparison_text, require_result
from .perfetto import save_trace
from .record import Record
from .report import save_report
from .routes import faster_routes
from .summary import summary
from .tables import explanation, html_table, kernel_table, layer_table

_SCREEN = 12  # a network of no more kernels is shown whole
_PAGE = 100  # and an op or a program


@dataclass(frozen=True, eq=False, repr=False)
class Result(Record):
    """The numbers and the timing of a run. It prints as its kernels, or a network's summary."""

    def table(self, by: str = "kernel") -> str:
        """A row for each "kernel" or each "layer", in the order in which they ran."""
        tables = {"kernel": kernel_table, "layer": layer_table}
        if by not in list(tables):
            raise unknown("table", by, tables)
        return tables[by](self)

    def explain(self) -> str:
        """Why each kernel takes as long as it does, and which routes would be faster."""
        paragraphs = [explanation(kernel, self.chip) for kernel in self._schedule.listed]
        advice = "\n".join(faster_routes(self._routes() if self._routes else ()))
        return "\n\n".join(filter(None, (*paragraphs, advice)))

    def compare(self, other: "Result", most: int | None = 20) -> str:
        """The chip keys that differ, and the `most` layers whose time differs most, as text."""
        require_result("other", other)
        return comparison_text(self, other, None if most is None else whole("most", most, 0))

    def save_trace(self, path: PathLike, full: Iterable[str] | bool = ()) -> None:
        """Write Chrome/Perfetto JSON, under 50 MB but for the layers in `full` (True: all)."""
        save_trace(self, path, full)

    def plot_timeline(self, path: PathLike | None = None) -> Any:
        """Draw the kernels and the pipes into a .png, .svg or .pdf file, or give the figure."""
        from .timeline import plot_timeline  # matplotlib is slow to import

        return plot_timeline(self, path)

    def save_report(self, path: PathLike, compare: "Result | None" = None) -> None:
        """Write one HTML file that works offline, beside `compare` if that is given."""
        save_report(self, path, compare)

    def _is_long(self) -> bool:
        return self._schedule.count > (_SCREEN if self._network else _PAGE)

    def __str__(self) -> str:
        return summary(self) if self._is_long() else kernel_table(self)

    def __repr__(self) -> str:
        count = self._schedule.count
        return f"<Result on {self.chip.name}: {count} kernels, {self.time_us:.2f} us>"

    def _repr_html_(self) -> str:
        return preformatted(str(self)) if self._is_long() else html_table(self)
