"""Starts the `forecheck` command."""

import signal


def main() -> None:
    # During the imports there is nothing to clean up, so Ctrl-C may simply end the process.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from forecheck.cli.main import run

    signal.signal(signal.SIGINT, handler)
    run()


if __name__ == "__main__":
    main()
