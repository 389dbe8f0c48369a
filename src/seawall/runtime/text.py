"""Names come from users' files, and may hold characters that a terminal or a typesetter would obey."""

import re

# Control characters, line separators, overrides of the writing direction, and bytes of a file's name that are not text.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable_line(text: str) -> str:
    r"""Each such character is spelled out, as in `\x1b` or `\n`."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """The same for a text of several lines."""
    return "\n".join(map(printable_line, text.split("\n")))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
