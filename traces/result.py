"""Result: what `run` returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.files import PathLike

from .kernel import KernelResult, as_dict

JSON_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The numbers and the timing of a run. Printing it gives a table of its kernels."""

    chip: Chip
    kernels: list[KernelResult]
    outputs: tuple[Array | None, ...] | None = None  # None for a timing-only run
    skipped: Mapping[str, int] = field(default_factory=dict)  # ops not simulated, with counts

    @property
    def cycles(self) -> int:
        return sum(kernel.cycles for kernel in self.kernels)

    @property
    def time_us(self) -> float:
        return self.cycles / self.chip.clock_mhz

    def explain(self) -> str:
        """Why each kernel takes as long as it does."""
        from .tables import explanation

        return "\n\n".join(explanation(kernel, self.chip) for kernel in self.kernels)

    def to_dict(self) -> dict[str, Any]:
        """The timing, as `npusim run --json` prints it."""
        return {
            "version": JSON_VERSION,
            "chip": self.chip.name,
            "cycles": self.cycles,
            "time_us": self.time_us,
            "kernels": [as_dict(kernel) for kernel in self.kernels],
            "skipped": dict(self.skipped),
        }

    def save_trace(self, path: PathLike, full: Iterable[str] | bool = ()) -> None:
        """Write Chrome/Perfetto JSON, under 50 MB but for the layers in `full` (True: all)."""
        from .perfetto import save_trace

        save_trace(self, path, full)

    def plot_timeline(self, path: PathLike) -> None:
        """Draw the kernels and the pipes into a .png, .svg or .pdf file."""
        from .timeline import plot_timeline

        plot_timeline(self, path)

    def save_report(self, path: PathLike, compare: "Result | None" = None) -> None:
        """Write one HTML file that works offline, with `compare` side by side if it is given."""
        from .report import save_report

        save_report(self, path, compare)

    def __str__(self) -> str:
        from .tables import kernel_table

        return kernel_table(self)

    def __repr__(self) -> str:
        return f"<Result on {self.chip.name}: {len(self.kernels)} kernels, {self.time_us:.2f} us>"

    def _repr_html_(self) -> str:
        from .tables import html_table

        return html_table(self)


def with_starts(result: Result) -> Iterator[tuple[int, KernelResult]]:
    start = 0
    for kernel in result.kernels:
        yield start, kernel
        start += kernel.cycles
