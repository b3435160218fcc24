"""For each ONNX op, the function that writes it as our ops."""

from ..site import Rule
from . import (
    arithmetic,
    attention,
    casts,
    control,
    creation,
    einsum,
    indexing,
    integers,
    norms,
    pools,
    products,
    recurrent,
    reductions,
    resizing,
    sequences,
    views,
)

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **attention.RULES,
    **casts.RULES,
    **control.RULES,
    **creation.RULES,
    **einsum.RULES,
    **indexing.RULES,
    **integers.RULES,
    **norms.RULES,
    **pools.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **resizing.RULES,
    **sequences.RULES,
    **views.RULES,
}
