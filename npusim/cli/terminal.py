"""What the commands print. Names come from users' files, so none may steer the terminal."""

import os
import sys

from npusim.base.errors import Error
from npusim.base.files import reason
from npusim.base.text import printable


def say(*parts: object) -> None:
    """Each on a line of standard output."""
    try:
        print(_safe("\n".join(map(str, parts))), flush=True)
    except BrokenPipeError:  # `head` has seen enough, and typer ends quietly
        raise
    except OSError as error:
        raise Error(f"cannot write to standard output: {reason(error)}") from None


def tell(message: object) -> None:
    """On standard error."""
    print(_safe(str(message)), file=sys.stderr)


def drop_unwritten_output() -> None:
    """Python would try it again on its way out, and report the same failure at length."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _safe(text: str) -> str:
    return "\n".join(line if line.isprintable() else printable(line) for line in text.split("\n"))
