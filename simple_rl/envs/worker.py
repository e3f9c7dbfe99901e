"""The program of a local worker. It serves until the trainer hangs up or dies."""

import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from simple_rl.core.errors import Error
from simple_rl.envs import watchdog

EXITING_SECONDS = 10  # After `close`, for threads that the env left running.


def main() -> None:
    lifeline, descriptor = map(int, sys.argv[1:3])
    patience, grace = map(float, sys.argv[3:5])
    del sys.argv[1:]  # An env may parse them.
    server = None
    with (
        watchdog.watched(lifeline, descriptor, patience, grace),
        suppress(EOFError, ConnectionError),
    ):
        from simple_rl.envs.server import EnvServer  # After the fork, since NumPy starts threads.

        os.set_inheritable(descriptor, False)
        connection, server = Connection(descriptor), EnvServer()
        while True:
            connection.send_bytes(server.reply(connection.recv_bytes()))
    try:
        if server:
            server.answer("close", None)
    except Error as error:
        print(f"simple-rl: closing the env failed: {error}", file=sys.stderr)
    signal.alarm(EXITING_SECONDS)
