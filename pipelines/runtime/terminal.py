"""Keep users' text, file names included, from acting on a terminal."""


def printable(text: str) -> str:
    """`text` with control characters, but for line feeds, spelt as escapes."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
