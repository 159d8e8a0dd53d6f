"""The command line: argument parsing and printing. Each command imports only what it needs."""

import time

START_TIME = time.monotonic()  # `--minutes` covers the whole command, imports included


def main() -> None:
    from simgnn.cli.commands import app

    app(obj=START_TIME, prog_name="simgnn")
