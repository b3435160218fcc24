"""What a run recorded, and its views: tables, Perfetto JSON, plots and HTML."""

from .kernel import KernelResult
from .result import Result

__all__ = ["KernelResult", "Result"]
