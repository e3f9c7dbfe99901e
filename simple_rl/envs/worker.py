"""The program of a local worker. It serves until the trainer hangs up or dies."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from simple_rl.process import keeper


def main() -> None:
    lifeline, descriptor = map(int, sys.argv[1:3])
    del sys.argv[1:]  # An env may parse them.
    keeper.fork_worker(lifeline, descriptor)
    from simple_rl.envs.hosting import Hosted  # After the fork, since NumPy starts threads.

    os.set_inheritable(descriptor, False)
    connection, hosted = Connection(descriptor), Hosted()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(hosted.reply(connection.recv_bytes()))
    hosted.answer("close", None)
