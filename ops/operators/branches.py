"""The condition under which a network holds the right branch of a model."""

from dataclasses import dataclass

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import Array

from .op import Check


@dataclass(frozen=True)
class CheckBranch(Check):
    """The network has only the branch of the node `where` for this value of its condition."""

    condition: bool
    where: str

    def verify(self, values: Array) -> None:
        if bool(values.all()) != self.condition:
            raise ArgumentError(
                f"the network has only the branch of {self.where} for {self.condition}, but these "
                f"values give {not self.condition}; export the model with a constant condition"
            )
