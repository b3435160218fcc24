"""A formula as routines on tiles: what each loads, computes and stores, and in which form.

Values that do not change in the inner loops are worked out in a routine before them. A reduction
over those loops adds its tiles into one, which is folded after them; what needs its result waits
for another pass.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from npusim.isa.dtypes import SIZES

from .expr import identity
from .forms import Form
from .formula import Term, stages
from .interleaving import interleaved
from .outline import Outline

_SMALL_INTEGERS = ("bool", "int8", "uint8")


@dataclass(eq=False)
class Value:
    form: Form
    home: str = "temporary"  # or "kept" between routines, or the queue that holds it: "in" or "out"


class Action(NamedTuple):
    op: str
    dst: Value
    args: tuple[Value, ...] = ()
    detail: Any = None
    scratch: tuple[Value, ...] = ()


def _kind(action: Action) -> str:
    if action.op == "reduce" and action.detail == "prod":
        return "product"
    return "transpose" if action.op == "pack" else action.op


@dataclass(eq=False)
class Routine:
    loads: list[tuple[int, Value]] = field(default_factory=list)  # with the operand's number
    actions: list[Action] = field(default_factory=list)
    stores: list[tuple[int, Value]] = field(default_factory=list)


def _term_digits(outline: Outline) -> list[frozenset[int]]:
    """The digits that each term varies along."""
    found: list[frozenset[int]] = []
    for term in outline.terms:
        own = outline.operands[term.detail].varying if term.op == "load" else frozenset()
        own = own.union(*(found[arg] for arg in term.args))
        found.append(own - outline.reduced if term.op == "reduce" else own)
    return found


class Schedule:
    """`passes` has, for each pass, the routine before the inner loops and that within them."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self.terms, self._operands = outline, outline.terms, outline.operands
        self.setup = Routine()
        self.passes: list[tuple[Routine, Routine]] = []
        self._digits = _term_digits(outline)
        self._inner = outline.inner_digits
        self._carried = bool(self._inner & outline.reduced)
        self._known: dict[tuple[int, Routine | None], Value] = {}
        self._totals: dict[int, Value] = {}  # for a reduction over the inner loops, a tile so far
        self._made_in: dict[Value, Routine] = {}
        stage = stages(self.terms) if self._carried else [0] * len(self.terms)
        for number in range(max(stage) + 1):
            self._pass(number, stage)
        for routine in self.routines:
            routine.actions = interleaved(routine.actions)

    @property
    def routines(self) -> list[Routine]:
        return [self.setup, *(routine for pair in self.passes for routine in pair)]

    @cached_property
    def work(self) -> set[tuple[str, str]]:
        """What its actions do, each with the type that it takes."""
        actions = (action for routine in self.routines for action in routine.actions if action.args)
        return {(_kind(action), action.args[0].form.dtype) for action in actions}

    def _pass(self, number: int, stage: list[int]) -> None:
        before, within = Routine(), Routine()
        self.passes.append((before, within))
        for place, operand in enumerate(self._operands):
            if operand.term is not None and stage[operand.term] == number:
                routine = within if operand.varying & self._inner else before
                self._store(routine, place, operand.term)
        for place, term in enumerate(self.terms):
            if term.op == "reduce" and stage[place] == number + 1:
                part = self._summand(within, term)
                start = repr(identity(term.detail, term.dtype))
                total = self._totals[place] = self._act(before, "fill", part.form, (), start)
                total.home = "kept"
                within.actions.append(Action("accumulate", total, (part,), term.detail))
                if self._made_in[part] is not within:
                    part.home = "kept"

    def _form(self, digits: frozenset[int], dtype: str) -> Form:
        lane, outer = self.outline.lane, tuple(d for d in self.outline.order if d in digits)
        if lane in digits:
            return Form("lanes", outer, (lane,), dtype)
        return Form("blocks", outer, (), dtype)

    def _act(
        self,
        routine: Routine,
        op: str,
        form: Form,
        args: tuple[Value, ...],
        detail: Any = None,
        scratch: tuple[Form, ...] = (),
    ) -> Value:
        for arg in args:
            if self._made_in[arg] is not routine:
                arg.home = "kept"
        value = Value(form)
        self._made_in[value] = routine
        routine.actions.append(Action(op, value, args, detail, tuple(map(Value, scratch))))
        return value

    def _value(self, number: int) -> Value:
        """A term's value. One in blocks is float32 or int32, whatever the term's type."""
        before, within = self.passes[-1]
        routine = within if self._digits[number] & self._inner else before
        key = number, routine if routine is within else None
        if key not in self._known:
            self._known[key] = self._compute(routine, number)
        return self._known[key]

    def _compute(self, routine: Routine, number: int) -> Value:
        term = self.terms[number]
        form = self._form(self._digits[number], term.dtype)
        if term.op == "const":
            value = self._act(self.setup, "fill", form, (), term.detail)
            value.home = "kept"
            return value
        if term.op == "load":
            return self._load(routine, term.detail)
        if term.op == "reduce":
            return self._reduce(
                routine, term, self._totals.get(number) or self._summand(routine, term)
            )
        source = self.terms[term.args[0]]
        is_int64_load = source.op == "load" and source.dtype == "int64"
        if is_int64_load and (form.kind == "blocks" or self._is_transposed(source.detail)):
            # Cast first: a block's int32 would lose the high word, and a transpose takes 4 bytes.
            return self._load(routine, source.detail, term.dtype)
        args = tuple(map(self._value, term.args))
        if term.op == "cast" and not term.detail:
            value = self._cast(routine, args[0], term.dtype)
            return self._cast(routine, value, _wide(term.dtype)) if form.kind == "blocks" else value
        bits = form._replace(kind="bits")
        return self._act(routine, term.op, form, args, term.detail, (bits,) * (term.op == "select"))

    def _cast(self, routine: Routine, value: Value, dtype: str) -> Value:
        """By the casts that the hardware has: 8-bit integers go through float16."""
        while (old := value.form.dtype) != dtype:
            if (old in _SMALL_INTEGERS) or (dtype in _SMALL_INTEGERS and old == "float32"):
                new = "float16"
            elif dtype in _SMALL_INTEGERS:
                new = dtype if old == "float16" else "float32"
            else:
                new = dtype
            value = self._act(routine, "cast", value.form._replace(dtype=new), (value,), "")
        return value

    def _copy(self, routine: Routine, value: Value, form: Form) -> Value:
        return value if value.form == form else self._act(routine, "copy", form, (value,))

    def _summand(self, routine: Routine, term: Term) -> Value:
        (number,) = term.args
        form = self._form(self._digits[number] | self.outline.reduced, term.dtype)
        return self._copy(routine, self._value(number), form)

    def _reduce(self, routine: Routine, term: Term, source: Value) -> Value:
        reduced = self.outline.reduced
        form = self._form(self._digits[term.args[0]] - reduced, term.dtype)
        sums = Form("sums", form.outer, source.form.inner, term.dtype)
        scratch = (source.form, sums, form) if self.outline.lane in reduced else (source.form,)
        return self._act(routine, "reduce", form, (source,), term.detail, scratch)

    def _forms(self, operand: int) -> tuple[Form, Form, Form]:
        """As it is in GM, the same with the lanes innermost, and as it is computed on."""
        own = self._operands[operand]
        form, (run, gap) = self._form(own.varying, own.dtype), own.burst
        if form.inner and run == form.inner:
            return form, form, form
        rest = tuple(digit for digit in form.outer if digit not in run)
        raw = Form("raw", rest + form.inner, run, form.dtype, gap)
        if form.kind == "blocks":
            form = form._replace(dtype=_wide(form.dtype))
        return raw, form._replace(outer=rest + run, gap=gap), form

    def _is_transposed(self, operand: int) -> bool:
        raw, _, form = self._forms(operand)
        return form.kind == "lanes" and raw != form

    def _load(self, routine: Routine, operand: int, dtype: str = "") -> Value:
        raw, transposed, form = self._forms(operand)
        transposed, form = (own._replace(dtype=dtype or own.dtype) for own in (transposed, form))
        value = Value(raw, "in")
        self._made_in[value] = routine
        routine.loads.append((operand, value))
        if raw == form:  # the queue's buffer is given back at the end of the routine
            outlives = self._inner and routine is self.passes[-1][0]
            return self._act(routine, "copy", form, (value,)) if outlives else value
        op = "spread" if form.kind == "blocks" else "transpose"
        value = self._act(routine, op, transposed, (self._cast(routine, value, form.dtype),))
        return self._copy(routine, value, form)

    def _store(self, routine: Routine, operand: int, number: int) -> None:
        term = self.terms[number]
        # Casts come last: only 4-byte values can be broadcast or packed, and none wider transposed.
        is_late = self.outline.lane not in self._digits[number] or self._widens_last(operand)
        if term.op == "cast" and not term.detail and is_late:
            number = term.args[0]
        if term.op == "const" and not self._operands[operand].is_padded:
            value = self._act(routine, "fill", self._forms(operand)[0], (), term.detail)
        else:
            value = self._as_stored(routine, operand, self._value(number))
        shared = self._inner and routine is self.passes[-1][0] and value in self._known.values()
        if value.home != "temporary" or shared:
            value = self._act(routine, "copy", value.form, (value,))
        value.home = "out"
        routine.stores.append((operand, value))

    def _widens_last(self, operand: int) -> bool:
        own = self._operands[operand]
        return own.dtype == "int64" and not own.is_padded and self._is_transposed(operand)

    def _as_stored(self, routine: Routine, operand: int, value: Value) -> Value:
        (raw, transposed, form), is_padded = self._forms(operand), self._operands[operand].is_padded
        value = self._copy(routine, value, transposed._replace(dtype=value.form.dtype))
        if form.kind == "blocks" or self._widens_last(operand):
            op = "pack" if form.kind == "blocks" else "transpose"
            value = self._act(routine, op, raw._replace(dtype=value.form.dtype), (value,))
            return self._cast(routine, value, raw.dtype)
        value = self._cast(routine, value, raw.dtype)
        has_other_readers = value.home == "in" and len(self.terms) > 1
        if self._made_in[value] is not routine or is_padded and has_other_readers:
            value = self._act(routine, "copy", value.form, (value,))
        if is_padded:
            routine.actions.append(Action("pad", value, (value,), operand))
        return value if raw == transposed else self._act(routine, "transpose", raw, (value,))


def _wide(dtype: str) -> str:
    return "int32" if dtype.startswith("int") and SIZES[dtype] > 1 else "float32"
