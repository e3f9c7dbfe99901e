"""The program of a `LearnerProcess`. It keeps no files: it runs the modes that it is asked to, and
asks back for the stored steps. On several hosts, process 0 repeats all that it hears to the others.
"""

import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from simple_rl.core.errors import Error, HostFailed, Interrupted
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.hindsight import Hindsight
from simple_rl.run.dataset import Dataset, Summary
from simple_rl.run.mode import Span
from simple_rl.run.schedule import Learning
from simple_rl.run.state import first_state
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices, hosts

IDLE_SECONDS = 1.0  # Between empty messages, without which a long collection would be a timeout.


class Leave(NamedTuple):
    """The last message."""

    exit_code: int


class _Server:
    """To its `Dataset` it is also the store."""

    collected_steps = 0

    def __init__(self, connection: Connection) -> None:
        self._connection, self._leads = connection, jax.process_index() == 0

    def serve(self) -> NoReturn:
        while True:
            try:
                method, arguments = self._receive()
                self._send("answer", getattr(self, method)(*arguments))
            except Error as error:  # Every host raises these alike.
                self._send("error", error)
            except FloatingPointError as error:
                self._send("error", FloatingPointError(str(error)))
            except Exception as error:
                if jax.process_count() > 1 and _is_lost_connection(error):
                    os._exit(Interrupted.exit_code)
                failure = f"the learner failed:\n{traceback.format_exc().rstrip()}"
                self._connection.send(("error", (Error if self._leads else HostFailed)(failure)))

    def import_from(self, paths: list[str]) -> None:
        sys.path[:] = paths

    def start(self, settings: Any, codecs: Any, limit: Any, sizes: Any, relabels: bool) -> None:
        relabel = Hindsight(self._goal_reward, settings.relabel, settings.seed)
        store: Any = self
        data = Dataset(
            settings, codecs, store, limit, sizes[0], sizes[1], relabel if relabels else None
        )
        self._learning, self._state = Learning(data), first_state(settings, codecs)
        self._learning.policy.compile(self._state)

    def read(self, last_epoch: int) -> Summary:
        return self._learning.read(last_epoch)

    def begin(self, name: str, arrays: Arrays | None, span: Span) -> None:
        [self._mode] = (x for x in self._learning.before + self._learning.after if x.name == name)
        if arrays is not None:
            self._state = trees.from_arrays(devices.gathered(self._state), arrays)
        self._state = self._mode.placed(self._state)
        self._work = self._mode.work(self._state, span)

    def advance(self) -> Any:
        with suppress(StopIteration):
            self._state, step, reports = next(self._work)
            return step, reports
        return None

    def gather(self) -> Arrays:
        return trees.to_arrays(devices.gathered(self._state))

    def finish(self, span: Span) -> Row:
        return self._mode.finish(self._state, span)

    def steps(self, epoch: int) -> int:
        return 0  # The room for all of them was given at the start.

    def batches(self, *epochs: int) -> Iterator[EpisodeBatch]:
        self._send("batches", epochs)
        yield from self._receive()

    def _goal_reward(self, *goals: Any) -> Any:
        self._send("goal_reward", goals)
        return self._receive()

    def _send(self, kind: str, content: Any) -> None:
        if self._leads:
            self._connection.send((kind, content))

    def _receive(self) -> Any:
        message = b""
        while not message:
            waiting = self._leads and self._connection.poll(IDLE_SECONDS)
            message = hosts.broadcast(self._connection.recv_bytes() if waiting else b"")
        if isinstance(content := pickle.loads(message), Leave):
            jax.distributed.shutdown()
            os._exit(content.exit_code)
        return content


def serve(descriptor: int) -> None:
    def leave_with_the_trainer() -> None:
        os.read(0, 1)
        os._exit(Interrupted.exit_code)

    threading.Thread(target=leave_with_the_trainer, daemon=True).start()
    connection = Connection(descriptor)
    with devices.set_up_jax(), devices.single_precision(), suppress(EOFError, ConnectionError):
        ours, checksum, level = connection.recv()
        logging.basicConfig(format="simple-rl: %(message)s")
        logging.getLogger("simple_rl").setLevel(logging.ERROR if ours.process else level)
        if ours.processes > 1:
            ours.join()
        checksums = multihost_utils.process_allgather(np.uint32(checksum))
        connection.send(("answer", bool((checksums == checksum).all())))
        _Server(connection).serve()


def _is_lost_connection(error: Exception) -> bool:
    """JAX has no class for it. The error of a collective names the library that carries it."""
    is_ours = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_ours and any(name in str(error).lower() for name in ("gloo", "nccl"))
