"""Options that come in a group: a dataclass, which a command takes as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it: with each group's fields in the group's place."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def grouped(**values: Any) -> None:
        built = {
            name: group(**{key: values.pop(key) for key in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**values, **built)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    vars(grouped)["__signature__"] = inspect.Signature(keywords)
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped
