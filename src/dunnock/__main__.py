"""The `dunnock` command."""

import signal
import sys


def main() -> int:
    # There is nothing to tidy up yet, and an import can turn KeyboardInterrupt into any error.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from dunnock.cli import main as command_line

    command_line.command_in(sys.argv[1:])
    signal.signal(signal.SIGINT, handler)
    return command_line.main()


if __name__ == "__main__":
    sys.exit(main())
