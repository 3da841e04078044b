"""Where the commands write."""

from rich.console import Console


def make_console(stderr: bool = False) -> Console:
    """Text is shown as it is, since paths and compilers' logs have brackets. Only a terminal wraps it."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console
