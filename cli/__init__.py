"""The `simple-rl` program."""

import logging
import signal
import sys

from simple_rl.core.errors import Error, Interrupted
from simple_rl.core.signals import stop

# The commands that step an env, and what each says when a signal stops it.
FAREWELLS = dict.fromkeys(["train", "collect"], str(Interrupted()))
FAREWELLS["evaluate"] = "stopped by a signal"


def main() -> None:
    # First of all, so that a signal during the slow imports is not fatal.
    if farewell := FAREWELLS.get("".join(sys.argv[1:2])):
        stop.own_process(farewell)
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
        log.error("%s", farewell if type(error) is Interrupted else error)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        if stop.hurried:
            sys.exit(128 + signal.SIGINT)
