"""Kernels that pair the two halves of each row: SwiGLU and rotary embeddings."""

from npusim import ops
from npusim.ops.kernels.compiler.expr import Expr

from .site import Rule, Site, by_name


def _halves(x: Expr) -> tuple[Expr, Expr]:
    half = x.shape[-1] // 2
    return x.slice(-1, 0, half), x.slice(-1, half, 2 * half)


def _side_by_side(site: Site, *halves: Expr) -> None:
    """The two halves of the last axis, as one kernel's two outputs."""
    site.give(*halves, outputs=site.outputs[:1] * 2)


def _swiglu_grad(site: Site) -> None:
    dy, (gate, value) = site.rows(0), _halves(site.rows(1))
    _side_by_side(
        site, ops.Silu().derivative(dy * value, gate, gate), dy * ops.Silu().formula(gate)
    )


def _rotary(site: Site) -> None:
    (x1, x2), (cos1, cos2), (sin1, sin2) = (_halves(site.x(n)) for n in range(3))
    _side_by_side(site, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)


def _swiglu(site: Site) -> None:
    gate, value = _halves(site.rows(0))
    site.give(ops.Silu().formula(gate) * value)


RULES: dict[str, Rule] = by_name(
    {
        "swiglu": _swiglu,
        "swiglugrad": _swiglu_grad,
        "rotarypositionembedding rotarypositionembeddinggrad rotarymul rotarymulgrad": _rotary,
    }
)
