"""Text that is safe to show."""


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
