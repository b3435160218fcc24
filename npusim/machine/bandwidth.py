"""GM transfers in flight, sharing the bandwidth of HBM and L2."""

from collections.abc import Callable
from math import ceil, inf
from typing import Any

import simpy

_SLACK = 1e-6  # cycles; keeps rounding noise from costing a whole one


class Flow:
    """One transfer on each of `cores` cores. `hbm` and `l2` are its shares at full speed."""

    __slots__ = ("cores", "done", "hbm", "l2", "left", "speed")

    def __init__(
        self, demand: tuple[int, float, float], cores: int, done: Callable[[], None]
    ) -> None:
        self.left: float
        self.left, self.hbm, self.l2 = demand
        self.cores, self.done = cores, done
        self.speed = 1.0


class SharedMemory:
    def __init__(self, env: simpy.Environment, record: bool) -> None:
        self.env = env
        self.hbm_load: list[tuple[int, float]] = []  # (cycle, share of the bandwidth in use)
        self._record = record
        self._flows: list[Flow] = []
        self.now = 0  # when the flows were last brought up to date
        self._alarm: simpy.Timeout | None = None
        self._finishing = self._is_crowded = False
        self.crowded = 0  # the cycles in which transfers have slowed each other

    def start(self, at: int, flow: Flow) -> None:
        if self._finishing and at <= self.now:
            self._flows.append(flow)
        else:
            simpy.Timeout(self.env, max(at - self.env.now, 0), flow).callbacks.append(self._arrive)

    def _arrive(self, event: Any) -> None:
        self._settle()
        self._flows.append(event.value)
        self._share()

    def _ring(self, event: Any) -> None:
        if event is not self._alarm:
            return
        self._settle()
        flows, self._flows, self._finishing = self._flows, [], True
        finished: list[Flow] = []
        for flow in flows:
            (self._flows if flow.left > _SLACK else finished).append(flow)
        for flow in finished:
            flow.done()
        self._finishing = False
        self._share()

    def _settle(self) -> None:
        now = int(self.env.now)
        elapsed, self.now = now - self.now, now
        self.crowded += elapsed * self._is_crowded
        for flow in self._flows:
            flow.left -= elapsed * flow.speed

    def _share(self) -> None:
        flows, hbm, l2 = self._flows, 0.0, 0.0
        for flow in flows:
            flow.speed = 1.0
            hbm += flow.hbm * flow.cores
            l2 += flow.l2 * flow.cores
        self._is_crowded = hbm > 1 or l2 > 1
        if hbm > 1:
            _throttle(flows, [flow.hbm for flow in flows])
        if l2 > 1:
            _throttle(flows, [flow.l2 * flow.speed for flow in flows])
        if self._record:
            self.hbm_load.append((self.now, sum(f.hbm * f.cores * f.speed for f in flows)))
        soonest = inf
        for flow in flows:
            if (cycles := (flow.left - _SLACK) / flow.speed) < soonest:
                soonest = cycles
        if flows:
            self._alarm = simpy.Timeout(self.env, ceil(soonest) if soonest > 0 else 0)
            self._alarm.callbacks.append(self._ring)


def _throttle(flows: list[Flow], wants: list[float]) -> None:
    """Max-min fairness: modest transfers get what they want, and the rest split what is left."""
    left, cores = 1.0, sum([flow.cores for flow in flows])
    for index in sorted(range(len(flows)), key=wants.__getitem__):
        flow, want, fair = flows[index], wants[index], left / cores
        if want > fair:
            flow.speed *= fair / want
            want = fair
        left -= want * flow.cores
        cores -= flow.cores
