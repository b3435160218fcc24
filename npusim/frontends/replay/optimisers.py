"""The optimisers' updates, and the Foreach kernels of PyTorch's."""

from collections.abc import Callable, Sequence

from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr
from npusim.ops.kernels.compiler.sections import one_kernel

from .site import SOME, Rule, Site, by_name


def _optimiser(update: Callable[..., Sequence[Expr]]) -> Rule:
    """Its large inputs are the weights, their state, and the gradient."""

    def rule(site: Site) -> None:
        size = site.inputs[0].size
        large = [t for t in site.inputs if t.size == size][: update.__code__.co_argcount]
        site.give(*update(*(site.x(t, (size,)) for t in large)), outputs=large)

    return rule


def _momentum(w: Expr, velocity: Expr, grad: Expr) -> Sequence[Expr]:
    velocity = velocity * SOME + grad * 0.25
    return w - velocity * SOME, velocity


def _adam(w: Expr, first: Expr, second: Expr, grad: Expr) -> Sequence[Expr]:
    first, second = first * SOME + grad * 0.1, second * SOME + grad * grad * 0.25
    return w * SOME - first * 0.25 / (maths.sqrt(second) * SOME + SOME), first, second


def _rms_prop(w: Expr, squares: Expr, velocity: Expr, grad: Expr) -> Sequence[Expr]:
    squares = squares * SOME + grad * grad * 0.25
    velocity = velocity * SOME + grad * 0.1 / maths.sqrt(squares + SOME)
    return w - velocity, squares, velocity


def _lamb_moments(grad: Expr, second: Expr, first: Expr, w: Expr) -> Sequence[Expr]:
    """The update, before its trust ratio, and the two moments."""
    first, second = first * SOME + grad * 0.1, second * SOME + grad * grad * 0.25
    return first * 0.25 / (maths.sqrt(second * SOME) + SOME) + w * SOME, second, first


def _lamb_weights(site: Site) -> None:
    """The inputs are two norms, the learning rate, the update and the weights."""
    update, w = (site.x(t, (t.size,)) for t in site.inputs[-2:])
    site.give(w - update * SOME)


def for_each(site: Site, operands: int, formula: Callable[..., Expr]) -> None:
    """Lists of tensors, one after another among the inputs."""
    tensors = [t for t in site.inputs if t.shape]
    count = len(tensors) // operands
    with one_kernel(site.lowering, site.launch.type):
        for place in range(count):
            own = tensors[place::count][:operands]
            site.give(formula(*(site.x(t, (t.size,)) for t in own)), outputs=own[:1])


RULES: dict[str, Rule] = by_name(
    {
        "applymomentum fusedmulapplymomentum": _optimiser(_momentum),
        "applyadam applyadamw adam adamweightdecay": _optimiser(_adam),
        "applyrmsprop": _optimiser(_rms_prop),
        "lambapplyoptimizerassign": _optimiser(_lamb_moments),
        "lambapplyweightassign": _lamb_weights,
    }
)
