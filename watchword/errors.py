"""The errors that end a command with a message and exit status 2."""


class WatchwordError(Exception):
    """The input is bad, or the machine cannot do what was asked. The message says what to do about it."""

    def lines(self) -> list[str]:
        return f"error: {self}".split("\n")


def printable(text: str) -> str:
    """Text from users with its control characters spelt out, so that it cannot drive a terminal or forge a line."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
