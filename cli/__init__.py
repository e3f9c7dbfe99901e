"""The `simple-rl` program."""

import logging
import sys

from simple_rl.process.errors import Error, Interrupted
from simple_rl.process.signals import stop

SAVES_ON_SIGNAL = ("train", "collect")


def main() -> None:
    # First of all, so that a signal during the slow imports is not fatal.
    if sys.argv[1:2] and sys.argv[1] in SAVES_ON_SIGNAL:
        stop.own_process()
    from .commands import program

    # As Python has it for stderr: a name that the terminal cannot show must not end the command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("simple-rl: %(message)s"))
    log = logging.getLogger("simple_rl")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        program(prog_name="simple-rl")
    except (Error, Interrupted, OSError) as error:
        log.error("%s", error)
        sys.exit(getattr(error, "exit_code", 1))
