"""The page of a sweep or a plan: its front, its points, and any two of them side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from npusim.base.files import PathLike

from .page import save_packed_page

MOST_TOTALS = 400_000  # in one file; the points on the front and the fastest come first


class PagePoint(NamedTuple):
    labels: Sequence[str]  # the values of the study's keys
    figures: Mapping[str, float | None]
    is_on_front: bool
    error: str | None
    settings: Mapping[str, str]  # that follow from the keys, such as those of a swept chip
    totals: Mapping[str, Mapping[str, float]]  # microseconds by layer, by kernel and so on


class StudyPage(NamedTuple):
    title: str
    keys: Sequence[str]
    points: Sequence[PagePoint]
    against: Sequence[str]  # the figures that the front trades against the time
    notes: Sequence[str] = ()
    left_out: Sequence[tuple[str, str, str]] = ()  # a way, the kind of reason, and the reason


def save_study_page(page: StudyPage, path: PathLike) -> None:
    points: list[dict[str, Any]] = [point._asdict() for point in page.points]
    room = MOST_TOTALS
    for point in sorted(points, key=_precedence):
        room -= sum(map(len, point["totals"].values()))
        kept = point["totals"].items() if room >= 0 else ()
        point["totals"] = [(key, list(times.items())) for key, times in kept]
        point["settings"] = list(point["settings"].items())
    save_packed_page(path, "study", ("study",), page._asdict() | {"points": points})


def _precedence(point: Mapping[str, Any]) -> tuple[bool, float]:
    return not point["is_on_front"], point["figures"]["time_us"] or 0
