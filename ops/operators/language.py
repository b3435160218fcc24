"""The fused kernels with which libraries train language models: rotary, SwiGLU and the loss.

The embedding and the loss may hold only a part of the vocabulary. `rank` then says which.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from ..kernels.compiler.joining import side_by_side
from .arithmetic import Mul
from .collectives import AllGather
from .copies import Concat, Reshape
from .indexing import Embedding, EmbeddingGrad
from .op import Call, Value
from .tensor_parallel import SplitOp
from .vector_op import VectorOp

IGNORED = -100  # the label that does not count
_ABSENT = -1e30  # the logit of padding. With -inf, a part that is all padding would give NaN


def _halves(x: Expr) -> tuple[Expr, Expr]:
    half = x.shape[-1] // 2
    return x.slice(x.rank - 1, 0, half), x.slice(x.rank - 1, half, 2 * half)


def _joined(first: Expr, second: Expr, like: Expr) -> Expr:
    return side_by_side([first, second], like.rank - 1).to(like.dtype).reshape(like.shape)


@dataclass(frozen=True)
class Rotary(VectorOp):
    """Turns each pair of elements that lie half the last axis apart. With `back`, the other way."""

    inputs = ("x", "cos", "sin")
    outputs = ("y",)
    back: bool = False

    @property
    def label(self) -> str:
        return "RotaryPositionEmbedding" + "Grad" * self.back

    def compute(self, x: Expr, cos: Expr, sin: Expr) -> Expr:
        first, second = _halves(x)
        if self.back:
            return _joined(first * cos + second * sin, second * cos - first * sin, x)
        return _joined(first * cos - second * sin, second * cos + first * sin, x)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [replace(self, back=not self.back)(call.dy[0], *call.x[1:]), None, None]


@dataclass(frozen=True)
class SwiGlu(VectorOp):
    """silu of the first half of the last axis, times the second."""

    inputs = ("x",)
    outputs = ("y",)

    def compute(self, x: Expr) -> Expr:
        gate, up = _halves(x)
        return (gate * maths.sigmoid(gate) * up).to(x.dtype)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        gate, up = _halves(x)
        share = maths.sigmoid(gate)
        d_up = dy * gate * share
        return _joined((dy * share + d_up - d_up * share) * up, d_up, x)


def _own(tokens: Expr, rank: Expr | None, size: int) -> tuple[Expr, Expr]:
    """Each token's place in this rank's part, and whether it lies there at all."""
    places = tokens.to("int32") if rank is None else tokens.to("int32") - rank * size
    return places, (places >= 0) & (places < size)


@dataclass(frozen=True)
class OwnTokens(VectorOp):
    """Each token's row in a part of the table, and 1 where it is read, and where it is trained."""

    inputs = ("tokens", "rank")
    outputs = ("rows", "read", "trained")
    size: int
    dtype: str
    padding_idx: int | None = None

    def compute(self, tokens: Expr, rank: Expr) -> Any:
        places, read = _own(tokens, rank, self.size)
        trained = read if self.padding_idx is None else read & tokens.ne(self.padding_idx)
        shares = (where(x, 1.0, 0.0).to(self.dtype).reshape((*x.shape, 1)) for x in (read, trained))
        return where(read, places, 0), *shares


@dataclass(frozen=True)
class SplitEmbedding(SplitOp):
    inputs = ("weight", "tokens", "rank")
    padding_idx: int | None = None

    def _own(self, weight: Value, *tokens: Value) -> Any:
        return OwnTokens(weight.shape[0], weight.dtype, self.padding_idx)(*tokens)

    def expand(self, weight: Value, tokens: Value, rank: Value) -> Any:
        rows, read, _ = self._own(weight, tokens, rank)
        return self.summed(Mul()(Embedding()(weight, rows), read))

    def gradient(self, call: Call) -> Sequence[Value | None]:
        dy, (rows, _, trained) = self.gathered(call.dy[0]), self._own(*call.x)
        return [EmbeddingGrad(call.x[0].shape[0])(Mul()(dy, trained), rows), None, None]


@dataclass(frozen=True)
class CountLabels(VectorOp):
    """Those that count, of the whole step. The first of a row has no token before it."""

    inputs = ("labels",)
    outputs = ("count",)
    _sums_over_step = True

    def compute(self, labels: Expr) -> Expr:
        counts = labels.to("int32").ne(IGNORED) & maths.positions(labels.shape, 1).ne(0)
        return where(counts, 1.0, 0.0).sum().reshape(())


@dataclass(frozen=True)
class _Logits(VectorOp):
    """On [tokens, a part of the vocabulary]. Labels and what each token has are columns."""

    vocabulary: int
    ranks: int

    def _real(self, x: Expr, rank: Expr | None) -> Expr:
        size = x.shape[1]
        if rank is None or size * self.ranks == self.vocabulary:
            return x
        return where(maths.positions(x.shape, 1) + rank * size < self.vocabulary, x.wide(), _ABSENT)


@dataclass(frozen=True)
class LogitSums(_Logits):
    """The logarithm of each row's sum of powers; and its label's logit, if this part has it."""

    inputs = ("x", "labels")
    optional = ("rank",)
    outputs = ("total", "chosen")

    @property
    def label(self) -> str:
        return "CrossEntropyLoss"

    def compute(self, x: Expr, labels: Expr, rank: Expr | None = None) -> Any:
        real, (places, is_here) = self._real(x, rank), _own(labels, rank, x.shape[1])
        largest = real.max(1)
        chosen = x.take(1, where(is_here, places, 0), from_end=False)
        total = maths.log(maths.exp(real - largest).sum(1)) + largest
        return total, where(is_here, chosen.wide(), 0.0)


@dataclass(frozen=True)
class JoinLogitSums(VectorOp):
    """Of all the parts, from [ranks, 2, tokens]."""

    inputs = ("sums",)
    outputs = ("total", "chosen")

    def compute(self, sums: Expr) -> Any:
        totals, chosen = (sums.slice(1, at, at + 1) for at in (0, 1))
        largest = totals.max(0)
        total = maths.log(maths.exp(totals - largest).sum(0)) + largest
        return [x.reshape((sums.shape[2], 1)) for x in (total, chosen.sum(0))]


@dataclass(frozen=True)
class TokenLosses(VectorOp):
    inputs = ("total", "chosen", "labels", "count")
    outputs = ("loss",)

    def compute(self, total: Expr, chosen: Expr, labels: Expr, count: Expr) -> Expr:
        return where(labels.ne(IGNORED), total - chosen, 0.0).sum().reshape(()) / count


@dataclass(frozen=True)
class LogitsGrad(_Logits):
    inputs = ("dy", "total", "x", "labels", "count")
    optional = ("rank",)
    outputs = ("dx",)

    @property
    def label(self) -> str:
        return "CrossEntropyLossGrad"

    def compute(
        self, dy: Expr, total: Expr, x: Expr, labels: Expr, count: Expr, rank: Expr | None = None
    ) -> Expr:
        places, _ = _own(labels, rank, x.shape[1])
        chances = maths.exp(self._real(x, rank) - total)
        is_label = maths.positions(x.shape, 1).to("float32").eq(places.to("float32"))
        scale = where(labels.ne(IGNORED), dy / count, 0.0)
        return (where(is_label, chances - 1.0, chances) * scale).to(x.dtype)


@dataclass(frozen=True)
class TokenCrossEntropy(SplitOp):
    """The sum of the tokens' losses over `count`. Only the logits are kept, in their own type."""

    inputs = ("x", "labels", "count")
    optional = ("rank",)
    outputs = ("loss", "total")
    vocabulary: int = 0

    def expand(self, x: Value, labels: Value, count: Value, *rank: Value) -> Any:
        sums = LogitSums(self.vocabulary, self.ranks)(x, labels, *rank)
        if self.ranks > 1:
            own = Concat(1)(*map(Reshape((1, 1, -1)), sums))
            sums = JoinLogitSums()(self._among(AllGather)(own))
        return TokenLosses()(*sums, labels, count), sums[0]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        dx = LogitsGrad(self.vocabulary, self.ranks)(call.dy[0], call.y[1], *call.x)
        return [dx, *[None] * (len(call.x) - 1)]
