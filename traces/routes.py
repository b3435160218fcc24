"""The routes of a run's convolutions as text: side by side, and those that would be faster."""

from collections import defaultdict
from collections.abc import Sequence

from npusim.base.text import printable

from .record import RouteTime
from .tables import text_table

_WORTH_SAYING = 0.98  # of the time that the route taken has


def _by_gradient(rows: Sequence[RouteTime]) -> list[list[RouteTime]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.layer, row.gradient].append(row)
    return list(groups.values())


def routes_table(rows: Sequence[RouteTime]) -> str:
    names = list(dict.fromkeys(row.route for row in rows))
    lines = []
    for group in _by_gradient(rows):
        times = {row.route: f"{'*' * row.is_taken}{row.time_us:,.2f}" for row in group}
        lines.append([group[0].layer, group[0].gradient, *(times.get(n, "") for n in names)])
    first = 0 if any(row.layer for row in rows) else 1
    header = ["layer", "gradient", *names][first:]
    table = text_table(header, [line[first:] for line in lines], ("layer", "gradient"))
    return f"{table}\nus of the whole op by itself, with that gradient on that route; * is taken"


def faster_routes(rows: Sequence[RouteTime]) -> list[str]:
    """A line for each gradient, with the argument that would speed it up."""
    lines = []
    for group in _by_gradient(rows):
        best = min(group, key=lambda row: row.time_us)
        for taken in (row for row in group if row.is_taken):
            if best.time_us < _WORTH_SAYING * taken.time_us:
                route = {best.gradient: best.route}
                where = f"{best.layer}: " if best.layer else ""
                argument = {best.layer: route} if best.layer else route
                lines.append(
                    f"{where}{best.gradient} takes the route {taken.route}, with which the op by "
                    f"itself takes {taken.time_us:,.1f} us; with route={argument}, "
                    f"{best.time_us:,.1f} us"
                )
    return list(map(printable, lines))
