"""The sections of a step's program, and the order in which a pipeline's stage runs them."""

from collections.abc import Iterator
from typing import NamedTuple

PASSES = ("forward", "backward")


class Section(NamedTuple):
    """A forward or a backward pass runs for each micro-batch; "before" and "after" run once.

    A pipeline cuts the model into chunks, which are dealt round its stages.
    """

    name: str = "after"
    chunk: int = 0
    last_only: bool = False  # for the last micro-batch alone, as the sum over replicas is

    @property
    def repeats(self) -> bool:
        return self.name in PASSES and not self.last_only

    @property
    def whole(self) -> "Section":
        """The pass that it is part of."""
        return Section(self.name, self.chunk)


class Pipeline(NamedTuple):
    micro_batches: int = 1
    stages: int = 1
    virtual_stages: int = 1  # the chunks on each stage
    width: int = 1  # the chips of each stage

    @property
    def chips(self) -> int:
        return self.stages * self.width

    def order(self, stage: int) -> Iterator[tuple[Section, int]]:
        """Each section with its micro-batch: one forward, one backward (Narayanan et al., 2021).

        The interleaved schedule goes by rounds of a micro-batch for each stage. A short last
        round is ordered as a whole one, less the passes that it lacks, so that none can hang.
        """
        stages, virtual, count = self.stages, self.virtual_stages, self.micro_batches
        later = stages - 1 - stage
        total = virtual * (-(-count // stages) * stages)
        ahead = min(later if virtual == 1 else 2 * later + (virtual - 1) * stages, total)

        def nth(name: str, number: int) -> Iterator[tuple[Section, int]]:
            rounds, rest = divmod(number, stages * virtual)
            chunk, micro_batch = rest // stages, rounds * stages + rest % stages
            chunk = chunk if name == "forward" else virtual - 1 - chunk
            if 0 <= number < total and micro_batch < count:
                yield Section(name, chunk * stages + stage), micro_batch

        yield Section("before"), 0
        for number in range(total + ahead):
            yield from nth("forward", number)
            yield from nth("backward", number - ahead)
        yield Section("after"), count - 1
