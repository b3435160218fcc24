"""A convolution's routes, simulated side by side: for "fastest", `explain` and `--routes`."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.program import Program
from npusim.machine.timing import cycles_alone, require_steps, time_program
from npusim.ops.graph.choices import Choice, Choices
from npusim.ops.graph.draft import Node
from npusim.ops.graph.layouts import fractal_specs
from npusim.ops.graph.lower import lower_op, offered_routes
from npusim.ops.graph.network import Network
from npusim.ops.operators.op import Op
from npusim.program_runs import Options
from npusim.traces.record import RouteTime


class Problem(NamedTuple):
    """An op by itself, and how it is timed."""

    op: Op
    specs: Sequence[Any]
    chip: Chip
    choice: Choice
    warm: bool = False
    exact: bool = False

    def lowered(self) -> Program:
        return lower_op(self.op, self.specs, self.chip, self._settled(), cycles_alone)

    def routes(self, layer: str = "") -> list[RouteTime]:
        """Each gradient by each route that applies, with the other gradient as it is."""
        offers = offered_routes(self.op, self.specs, self.chip, self._settled())
        taken, rows = {gradient: offer.taken for gradient, offer in offers.items()}, []
        for gradient, offer in offers.items():
            ways = [self.choice._replace(routes=taken | {gradient: name}) for name in offer.routes]
            for way, cycles in self._times(ways):
                name, time_us = way.routes[gradient], cycles / self.chip.clock_mhz
                rows.append(RouteTime(layer, gradient, name, time_us, name == offer.taken))
        return rows

    def _settled(self) -> Choice:
        """With the routes that "fastest" comes to."""
        if not self.choice.searches:
            return self.choice
        offers = offered_routes(self.op, self.specs, self.chip, self.choice)
        times = self._times(self.choice.each_route(offers))
        return min(times, key=itemgetter(1))[0] if times else self.choice

    def _times(self, choices: Sequence[Choice]) -> list[tuple[Choice, int]]:
        """Without those that are refused, as for their memory."""
        found = []
        for choice in choices:
            with suppress(ArgumentError):
                program = lower_op(self.op, self.specs, self.chip, choice, cycles_alone)
                require_steps(program, whole=self.exact)
                kernels = time_program(program, self.chip, self.warm, lambda: None, self.exact)
                found.append((choice, sum(kernel.cycles for kernel in kernels)))
        return found


def problem_in(
    network: Network, node: Node, chip: Chip, choices: Choices, options: Options
) -> Problem:
    """One of a network's ops, by itself."""
    specs: Any = [network._specs[name] if isinstance(name, str) else name for name in node.inputs]
    if network.fractal and "plain_layouts" not in chip.features:
        specs = fractal_specs(node.op, specs)
    return Problem(node.op, tuple(specs), chip, choices.of(node), options.warm, options.exact)


def network_routes(
    network: Network, chip: Chip, choices: Choices, options: Options
) -> list[RouteTime]:
    routed = (node for node in network.nodes if node.op._routed)
    return [
        row
        for node in routed
        for row in problem_in(network, node, chip, choices, options).routes(node.layer)
    ]
