"""The `lowbit` command."""

import signal
import sys

from ._native import run_command


def main() -> None:
    # Python's SIGINT handler would run only after the native call returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_command(["lowbit", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
