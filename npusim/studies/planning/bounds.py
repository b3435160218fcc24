"""Cheap lower bounds on a way's time and memory, from a model of two blocks that is simulated.

They only rank the ways, and rule some out. Every figure of a plan's rows is a simulation's.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from npusim.fitting import programs_of
from npusim.frontends.language.layout import EXPERTS, Layout
from npusim.frontends.language.loading import Source, language_network
from npusim.frontends.language.splitting import blocks_of_chunks, own_vocabulary, recomputed
from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES
from npusim.isa.links import Group, Transfer, cost_of
from npusim.ops.graph.recipe import Recipe
from npusim.program_runs import Options, placed
from npusim.traces.kernel import KernelResult

from .ways import Way

_BLOCK = "model.layers.1"
_HEAD = ("model.norm", "lm_head", "loss")
_BY_BLOCK = ("forward", "backward", "recomputing", "saved")
_BY_TOKEN = (*_BY_BLOCK, "embedding", "head", "head_bytes")
_MARGIN = 0.985  # as the kernels of a whole model meet L2 in other states
_BETTER = 0.97  # how much faster than the unsplit model on its largest batch a token might be


class Probe(NamedTuple):
    """One micro-batch on one tensor-parallel group. Times are in us, with what links leave bare."""

    forward: float  # of a block
    backward: float
    recomputing: float
    embedding: float
    head: float
    update: float  # for each parameter
    saved: float  # bytes that a block keeps for its backward pass
    head_bytes: float  # that the head and the loss take at most


class Stage(NamedTuple):
    chunks: Sequence[Sequence[bool]]  # for each block, whether it is recomputed
    shared: int  # the parameters of one rank that all replicas have
    experts: int  # and those of its experts

    @property
    def parameters(self) -> int:
        return self.shared + self.experts

    def groups(self, recipe: Recipe) -> list[tuple[int, int]]:
        """Parameters, with the number of their replicas."""
        pairs = (self.shared, recipe.dp), (self.experts, recipe.dp // recipe.ep)
        return [pair for pair in pairs if pair[0]]


class Bounds:
    def __init__(self, source: Source, chip: Chip, dtype: str, seq: int, most_batch: int) -> None:
        self._source, self._shape, self._chip = source, source.shape, chip
        self._dtype, self._seq, self._most_batch = dtype, seq, most_batch
        self._probes: dict[tuple[int, int, bool, int], Probe] = {}
        self._kept: list[object] = []  # so that their kernels need not be timed again
        self._stages = cache(self._stages_of)

    def _stages_of(self, recipe: Recipe, recompute: bool | int) -> list[Stage]:
        shape, pp = self._shape, recipe.pp
        counts = blocks_of_chunks(shape.blocks, recipe)
        owners = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
        flags = iter(recomputed(recompute, owners, pp))
        chunks = [[next(flags) for _ in range(count)] for count in counts]
        parameters = cache(Layout(shape, recipe, 1, self._seq, self._dtype, "", True).parameters)
        table, sparse = own_vocabulary(shape, recipe.tp) * shape.hidden, shape.expert_blocks
        tables = [1 + (not shape.is_tied)] if pp == 1 else [1, *[0] * (pp - 2), 1]
        sizes = [[count * table, 0] for count in tables]
        for block, chunk in enumerate(owners):
            for own in parameters(block in sparse):
                sizes[chunk % pp][own.name.startswith(EXPERTS)] += prod(own.spec.shape)
        return [Stage(chunks[n::pp], *sizes[n]) for n in range(pp)]

    def _of(self, way: Way) -> list[Stage]:
        recompute = self._shape.blocks if way.recompute is True else way.recompute
        own, most = way.recipe, -(-self._shape.blocks // way.recipe.pp)
        split = Recipe(tp=own.tp, pp=own.pp, ep=own.ep, virtual_stages=own.virtual_stages)
        return self._stages(split, min(recompute, most))

    def is_probed(self, way: Way) -> bool:
        return _key(way) in self._probes

    def probe(self, way: Way) -> None:
        tp, batch, splits, ep = _key(way)
        experts = self._shape.experts and self._shape.experts._replace(dense_blocks=frozenset())
        shape = self._shape._replace(windows=self._shortest(), experts=experts)
        source = self._source._replace(shape=shape)
        recipe = Recipe(dp=ep, ep=ep, tp=tp, sequence_parallel=splits, tp_overlap=tp > 1)
        sizes: dict[str, Any] = {
            "batch": batch,
            "dtype": self._dtype,
            "seq": self._seq,
            "recompute": False,
        }
        network = language_network(source, recipe, **sizes)
        programs = programs_of(network, self._chip)
        kernels = (
            placed(programs, recipe.pipeline, self._chip, Options(False, None, False))
            .schedule()
            .placed
        )
        parameters = sum(prod(network._specs[name].shape) for name in network._anatomy.gradients)
        self._kept.append(programs)
        found = _measured([k for k in kernels if k.cores], parameters)
        # Dense blocks between those with experts might cost next to nothing.
        share = len(self._shape.expert_blocks) / self._shape.blocks or 1
        self._probes[_key(way)] = found._replace(
            **{x: getattr(found, x) * share for x in _BY_BLOCK}
        )

    def _shortest(self) -> tuple[int | None, ...]:
        return (min(filter(None, self._shape.windows), default=None),) * 2

    def _probe(self, way: Way) -> Probe:
        """Its own; or until that is simulated, the best that any could do."""
        if self.is_probed(way):
            return self._probes[_key(way)]
        whole = Way(self._most_batch, Recipe(ep=way.recipe.ep))
        if not self.is_probed(whole):
            self.probe(whole)
        best = self._probes[_key(whole)]
        share = way.batch / whole.batch / way.recipe.tp
        return best._replace(**{name: getattr(best, name) * share * _BETTER for name in _BY_TOKEN})

    def static_bytes(self, way: Way) -> float:
        """Of the weights, gradients and state on the fullest chip."""
        return max(sum(self._static(way.recipe, stage)) for stage in self._of(way))

    def _static(self, recipe: Recipe, stage: Stage) -> list[float]:
        """The bytes of AdamW's state with any master weights, the gradients and the weights."""
        size = SIZES[self._dtype]
        wholes, shards = stage.parameters, _sharded(stage, recipe)
        each = 8 + 4 * (size < 4), 4, size
        return [n * (shards if level < recipe.shards else wholes) for level, n in enumerate(each)]

    def memory(self, way: Way) -> float:
        recipe, probe, peaks = way.recipe, self._probe(way), []
        rows = way.batch * self._seq / (recipe.tp if recipe.sequence_parallel else 1)
        kept = {False: probe.saved, True: rows * self._shape.hidden * SIZES[self._dtype]}
        pipeline = recipe.pipeline._replace(micro_batches=min(recipe.accumulate, 3 * recipe.pp))
        working = probe.saved * (way.recompute is True)  # of the block that is being recomputed
        for number, stage in enumerate(self._of(way)):
            sizes = [sum(map(kept.__getitem__, chunk)) for chunk in stage.chunks]
            held = most = 0.0
            for section, _ in pipeline.order(number):
                change = {"forward": 1, "backward": -1}.get(section.name, 0)
                held += change * sizes[section.chunk // recipe.pp]
                head = probe.head_bytes * (section.chunk == recipe.chunks - 1)
                most = max(most, held + max(head, working))
            state, gradients, weights = self._static(recipe, stage)
            are_kept = recipe.accumulate > 1 or recipe.shards == 1  # else they come as those go
            passing = most + gradients if are_kept else max(most, gradients)
            peaks.append(state + weights + passing)
        return max(peaks)

    def time(self, way: Way) -> float:
        """A stage starts after those before it, and they end after it."""
        recipe, probe, stages = way.recipe, self._probe(way), self._of(way)
        count, filling, ends = recipe.accumulate, 0.0, []
        for number, stage in enumerate(stages):
            passes = [
                sum(probe.forward + probe.backward + probe.recomputing * x for x in chunk)
                for chunk in stage.chunks
            ]
            passes[0] += probe.embedding * (number == 0)
            passes[-1] += probe.head * (number == recipe.pp - 1)
            if count > 1 and recipe.shards < 2:  # adding reads the sum, which a cast does not
                passes[0] += 4 * stage.parameters / self._chip.hbm.bandwidth * 1e6
            summing, gathering = self._links(recipe, stage)
            blocks = sum(map(len, stage.chunks))
            if recipe.shards < 2:
                backward = probe.backward * blocks * min(count, 2) + probe.head
                work = count * sum(passes) + max(summing - backward, 0)
            else:
                fetching, forward = gathering * (recipe.shards == 3), probe.forward * blocks
                # Nothing hides a pass's first gathering or its last sum, of at least one matrix.
                bare = self._matrix(recipe) / stage.parameters * len(passes)
                pairs = (forward, fetching), (sum(passes) - forward, fetching + summing)
                work = count * sum(max(own + bare * links, links) for own, links in pairs)
            updating = probe.update * (
                _sharded(stage, recipe) if recipe.shards else stage.parameters
            )
            ends.append((filling + work, updating + gathering * (recipe.shards in (1, 2))))
            filling += passes[0]
        # Only the first stage has to wait for the backward passes of all.
        return _MARGIN * max(
            max(work for work, _ in ends) + ends[0][1],
            *(work + rest - filling for work, rest in ends),
        )

    def _matrix(self, recipe: Recipe) -> float:
        """The parameters of a rank's q, k and v."""
        shape = self._shape
        return (shape.heads + 2 * shape.kv_heads) * shape.head_size * shape.hidden / recipe.tp

    def _links(self, recipe: Recipe, stage: Stage) -> tuple[float, float]:
        """The us of summing the gradients over the replicas, and of gathering the weights."""

        def time(kind: str, dtype: str) -> float:
            costs = (
                cost_of(
                    Transfer(
                        kind, Group(n, recipe.tp * recipe.dp // n, recipe.chips), dtype, (count,)
                    ),
                    self._chip,
                )
                for count, n in stage.groups(recipe)
                if n > 1
            )
            return sum(cost.links_us + cost.latency_us for cost in costs)

        summing = "reduce_scatter" if recipe.shards else "all_reduce"
        return time(summing, "float32"), time("all_gather", self._dtype)


def _sharded(stage: Stage, recipe: Recipe) -> float:
    """A rank's share of the parameters under ZeRO."""
    return sum(count / replicas for count, replicas in stage.groups(recipe))


def _key(way: Way) -> tuple[int, int, bool, int]:
    return way.recipe.tp, way.batch, way.recipe.sequence_parallel, way.recipe.ep


def _measured(kernels: Sequence[KernelResult], parameters: int) -> Probe:
    """A kernel's time runs from the end of the one before it, and so has its wait for the links."""
    ends = (0.0, *(kernel.start_us + kernel.time_us for kernel in kernels))
    spans = [
        (kernel, end - start) for kernel, (start, end) in zip(kernels, pairwise(ends), strict=True)
    ]

    def time(layers: str | tuple[str, ...], *phases: str) -> float:
        return sum(us for k, us in spans if k.layer.startswith(layers) and k.phase in phases)

    def held(layers: str | tuple[str, ...], phase: str) -> list[int]:
        return [k._held for k in kernels if k.layer.startswith(layers) and k.phase == phase]

    forward = time(_BLOCK, "forward")
    last = [
        us
        for k, us in spans
        if k.layer in (_BLOCK, f"{_BLOCK}.mlp.down_proj") and k.phase == "forward"
    ]
    before_head = held(_HEAD, "forward")[0]
    return Probe(
        forward=forward,
        backward=time(_BLOCK, "backward"),
        recomputing=forward - sum(last),  # nothing needs the block's result again
        embedding=time("model.embed_tokens", "forward", "backward"),
        head=time(_HEAD, "forward", "backward"),
        update=sum(k.time_us for k in kernels if k.phase == "optimizer") / parameters,
        saved=before_head - held(_BLOCK, "forward")[0],
        head_bytes=max(held("loss", "backward")) - before_head,
    )
