"""Batch, layer and RMS norms, softmax, and their gradients."""

from collections.abc import Callable, Sequence

from npusim import ops
from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr, where
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators import norms

from .launch import Stored
from .site import SOME, Rule, Site, by_name


def by_channel(x: Expr) -> Sizes:
    """The axes that a batch norm sums over, in NC1HWC0 or channels first."""
    return (0, 2, 3) if x.rank == 5 else (0, *range(2, x.rank))


def batch_sums(site: Site, x: Expr, outputs: Sequence[Stored]) -> None:
    site.give(x.sum(by_channel(x)), (x * x).sum(by_channel(x)), outputs=outputs)


def _batch_norm_sums(site: Site) -> None:
    dy, x = site.x(0), site.x(1)
    shape = [1 if axis in by_channel(x) else n for axis, n in enumerate(x.shape)]
    mean, variance = site.x(2, shape), site.x(3, shape)
    site.give(
        (dy * (x - mean)).sum(by_channel(x)) * maths.rsqrt(variance + SOME), dy.sum(by_channel(x))
    )


def _layer_norm(site: Site) -> None:
    width = site.inputs[1].size
    site.give(*ops.LayerNorm().compute(site.rows(0, width), *(site.x(n, (width,)) for n in (1, 2))))


def _rms_norm(site: Site) -> None:
    width = site.inputs[1].size
    site.give(*ops.RmsNorm().compute(site.rows(0, width), site.x(1, (width,))))


def _add_rms_norm(site: Site) -> None:
    """A fourth input is a bias of y. The outputs are y, rstd and the sum."""
    width = site.inputs[2].size
    total = site.rows(0, width) + site.rows(1, width)
    y, rstd = ops.RmsNorm().compute(total, site.x(2, (width,)))
    if len(site.inputs) > 3 and site.inputs[3].is_recorded:
        y = y + site.x(3, (width,))
    _give_recorded(site, y, rstd, total)


def _add_layer_norm(site: Site) -> None:
    """A fifth input is a bias of the sum. The outputs are y, the mean, rstd and the sum."""
    width = site.inputs[2].size
    total = site.rows(0, width) + site.rows(1, width)
    if len(site.inputs) > 4 and site.inputs[4].size >= width > 1:
        total = total + site.rows(4, width)
    y, mean, rstd = ops.LayerNorm().compute(total, *(site.x(n, (width,)) for n in (2, 3)))
    _give_recorded(site, y, mean, rstd, total)


def _give_recorded(site: Site, *results: Expr) -> None:
    """Only those that were asked for: the others have no shape."""
    pairs = [(x, t) for x, t in zip(results, site.outputs, strict=False) if t.shape and t.size]
    site.give(*(x for x, _ in pairs), outputs=[t for _, t in pairs])


def _norm_gradients(centred: bool, dx: bool, parameters: bool) -> Rule:
    """The inputs are dy, x, the rows' statistics, and the scale."""

    def rule(site: Site) -> None:
        width = (site.inputs[4 if centred else 3] if dx else site.outputs[0]).size
        dy, x = site.rows(0, width), site.rows(1, width)
        if not dx and len(site.inputs) == 2:  # x has been normalised already
            site.give((dy * x).sum(0), dy.sum(0))
            return
        rstd, mean = site.rows(2, 1), site.rows(3, 1) if centred else None
        results = []
        if dx:
            weight = site.x(4 if centred else 3, (width,))
            results.append(norms.LayerNormXBackprop().compute(dy, x, rstd, mean, weight))
        if dx and not parameters and len(site.outputs) > 1:
            results.append((x - mean) * rstd)  # type: ignore[operator]
        if parameters:
            normal = (x if mean is None else x - mean) * rstd
            results += [(dy * normal).sum(0), *[dy.sum(0)] * centred]
        site.give(*results)

    return rule


def _masked_softmax(site: Site) -> None:
    site.give(ops.Softmax().compute(where(site.x(1), -10000.0, site.x(0) * SOME)))


def _cross_entropy(site: Site) -> None:
    chances, labels = ops.LogSoftmax().compute(site.rows(0)), site.rows(1)
    site.give((chances * labels).sum(1), maths.exp(chances) - labels)


def _on_rows(compute: Callable[..., Expr], count: int) -> Rule:
    return lambda site: site.give(compute(*map(site.rows, range(count))))


def _softmax_grad(dy: Expr, y: Expr) -> Expr:
    return ops.Softmax().derivative(dy, y, y)


def _scaled_softmax_grad(site: Site) -> None:
    """The third input is a factor: a scalar, or one for each element."""
    factor = site.rows(2) if site.inputs[2].size == site.inputs[0].size else SOME
    site.give(_softmax_grad(site.rows(0), site.rows(1)) * factor)


RULES: dict[str, Rule] = by_name(
    {
        "bntrainingreduce": lambda s: batch_sums(s, s.x(0), s.outputs),
        "bntrainingupdategrad": _batch_norm_sums,
        "layernorm": _layer_norm,
        "addlayernorm inplaceaddlayernorm": _add_layer_norm,
        "layernormxbackprop": _norm_gradients(True, True, False),
        "layernormbetagammabackprop": _norm_gradients(True, False, True),
        "layernormgrad": _norm_gradients(True, True, True),
        "rmsnorm": _rms_norm,
        "addrmsnorm inplaceaddrmsnorm addrmsnormbias": _add_rms_norm,
        "rmsnormgrad": _norm_gradients(False, True, True),
        "softmax": _on_rows(ops.Softmax().compute, 1),
        "logsoftmax": _on_rows(ops.LogSoftmax().compute, 1),
        "softmaxgrad confusionsoftmaxgrad scaledmaskedsoftmaxgrad": _on_rows(_softmax_grad, 2),
        "softmaxgradext": _scaled_softmax_grad,
        "logsoftmaxgrad": _on_rows(lambda dy, y: ops.LogSoftmax().derivative(dy, y, y), 2),
        "scaledmaskedsoftmax": _masked_softmax,
        "softmaxcrossentropywithlogits": _cross_entropy,
    }
)
