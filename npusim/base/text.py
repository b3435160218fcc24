"""Users' text on its way to a terminal."""


def printable(text: str) -> str:
    """With each character that would steer a terminal spelt out, such as \\x1b."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
