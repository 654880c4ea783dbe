"""Tables whose cells may come from anyone's files."""

from collections.abc import Container, Sequence

from ntransformer.cli import console


def one_line(text: str) -> str:
    """Harmless on a terminal, and unable to pass for further rows."""
    return console.harmless(text).replace("\n", r"\n").replace("\t", r"\t")


def table(rows: Sequence[Sequence[str]], right: Container[int]) -> list[str]:
    """`right` has the columns that are aligned to the right."""
    from rich.cells import cell_len

    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in right else cell + space

    return ["   ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]
