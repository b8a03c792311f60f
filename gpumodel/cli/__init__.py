"""The command line."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Ctrl-C ends a command quietly, also while NumPy and the model are still loading."""
    try:
        from gpumodel.cli.commands import run

        return run(arguments)
    except KeyboardInterrupt:
        return 130
