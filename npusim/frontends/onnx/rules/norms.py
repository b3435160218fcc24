"""ONNX's norms, softmaxes and losses."""

from math import prod
from typing import Any

from npusim import ops
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value
from npusim.ops.operators.resampling import WindowSum

from ...shaping import expand, positions, reshape
from ..site import Rule, Site, widened
from ..tensors import Weight


def _scales(n: Site, *places: int) -> list[Any]:
    """A norm's stay in float32."""
    return [n.x(place, "float32") for place in places]


def _batch_norm(n: Site) -> Any:
    training = bool(n.get("training_mode") or any(n.outputs[1:]))
    buffers = [entry for entry in n.inputs[3:5] if type(entry) is Weight]
    if n.context.mode == "inference":  # in evaluation mode, unless its statistics are read
        training = any(map(n.wanted, range(1, 5)))
    if n.context.mode == "step" and not training and len(buffers) == 2:
        n.note("its batch norms are exported for inference, but the step trains them")
        training = True
    for buffer in buffers:
        n.context.master(buffer, learnt=False)
    op = ops.BatchNorm(training, 1 - n.get("momentum", 0.9), n.get("epsilon", 1e-5))
    y, mean, rstd, *running = op(n.x(), *_scales(n, 1, 2, 3, 4))
    if training and len(buffers) == 2:
        n.draft.outputs |= {old.name: new.name for old, new in zip(buffers, running, strict=False)}
    variance = None
    if training and (n.wanted(2) or n.wanted(4)):
        # The chip's kernel keeps the unbiased variance, but ONNX's results have the biased one.
        variance = ops.ReduceVariance((0, *range(2, len(y.shape))), correction=0)(widened(n.x()))
        running[1] = ops.Add(op.momentum)(ops.Mul()(n.x(4, "float32"), 1 - op.momentum), variance)
    return y, *running, mean, variance


def _layer_norm(n: Site) -> Any:
    x = n.x()
    shape, eps = x.shape[n.axis(-1) :], n.get("epsilon", 1e-5)
    scales = _scales(n, 1, 2)
    # A scale or a bias may also vary along the axes that are not normalised.
    apart = any(scale and prod(scale.shape[: -len(shape)]) != 1 for scale in scales)
    own = [s and expand(reshape(s, s.shape[-len(shape) :]), shape) for s in scales * (not apart)]
    if n.kind == "RMSNormalization":
        y, *statistics = ops.RmsNorm(len(shape), eps)(x, *own[:1])
    else:
        y, *statistics = ops.LayerNorm(len(shape), eps)(x, *own)
    if apart:
        y = ops.Mul()(y, scales[0])
        y = cast_to(ops.Add()(y, scales[1]) if scales[1] else y, x.dtype)
    return y, *statistics


def _group_norm(n: Site) -> Any:
    x = n.x()
    channels, groups = x.shape[1], n.get("num_groups", x.shape[1])
    scales = _scales(n, 1, 2)
    if groups != channels and scales[0].shape == (groups,):  # as opset 18 has them
        spread = (expand(reshape(s, (groups, 1)), (groups, channels // groups)) for s in scales)
        scales = [reshape(scale, (channels,)) for scale in spread]
    return ops.GroupNorm(groups, n.get("epsilon", 1e-5))(x, *scales)[0]


def _local_response(n: Site) -> Any:
    x, size = widened(n.x()), n.get("size")
    rows = reshape(x, (*x.shape[:2], prod(x.shape[2:])))
    sums = WindowSum(rows.shape[1:], (size, 1), (1, 1), ((size - 1) // 2, 0), (1, 1))
    total = ops.Mul()(sums(ops.Mul()(rows, rows)), n.get("alpha", 1e-4) / size)
    factor = ops.Pow()(ops.Add()(total, n.get("bias", 1.0)), -n.get("beta", 0.75))
    return cast_to(ops.Mul()(x, reshape(factor, x.shape)), n.x().dtype)


def _lp_norm(n: Site) -> Any:
    x, total = widened(n.x()), ops.ReduceSum(n.axis(-1), True)
    sums = total(ops.Abs()(x) if n.get("p", 2) == 1 else ops.Mul()(x, x))
    sums = ops.Where()(ops.Compare("eq")(sums, 0), 1.0, sums)
    return cast_to(ops.Div()(x, sums if n.get("p", 2) == 1 else ops.Sqrt()(sums)), n.x().dtype)


def _mean_variance_norm(n: Site) -> Any:
    x, axes = widened(n.x()), n.get("axes", (0, 2, 3)) or None
    spread = ops.Add()(
        ops.Sqrt()(ops.ReduceVariance(axes, True, correction=0)(x)), n.get("epsilon", 1e-9)
    )
    return cast_to(ops.Div()(ops.Sub()(x, ops.ReduceMean(axes, True)(x)), spread), n.x().dtype)


def _hardmax(axis: int = -1) -> Any:
    def first_largest(x: Value) -> Any:
        places = positions(x.draft, x.shape, axis)
        return cast_to(ops.Compare("eq")(places, ops.ArgMax(axis, True)(x)), x.dtype)

    return first_largest


def _softmax(kind: Any) -> Rule:
    def rule(n: Site) -> Any:
        x, axis = n.x(), n.axis(-1 if n.opset >= 13 else 1)
        if n.opset >= 13 or axis == len(x.shape) - 1:
            return kind(axis)(x)
        rows = reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))  # as it was before opset 13
        return reshape(kind()(rows), x.shape)

    return rule


def _class_loss(n: Site) -> Any:
    loss = ops.NllLoss(n.get("reduction", "mean"), n.get("ignore_index", -100))
    if n.kind == "NegativeLogLikelihoodLoss":
        return loss(*n.all())[0]
    log_chances = ops.LogSoftmax(1)(n.x())
    return loss(log_chances, *n.all()[1:])[0], log_chances


RULES: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "LRN": _local_response,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "Softmax": _softmax(ops.Softmax),
    "LogSoftmax": _softmax(ops.LogSoftmax),
    "Hardmax": _softmax(_hardmax),
    "NegativeLogLikelihoodLoss": _class_loss,
    "SoftmaxCrossEntropyLoss": _class_loss,
}
