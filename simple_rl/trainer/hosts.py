"""One run over several processes, on `jax.distributed`. They all make the same calls, in order."""

import os
import socket
import subprocess
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from simple_rl.core.errors import UsageError

JOINING_SECONDS = 300
SILENT_SECONDS = 20  # After which a process counts as lost.
# Of a broadcast's parts. Each size is compiled for.
SHORT_BYTES, LONG_BYTES = 2**10, 2**20
PORTS = range(20_000, 32_000)  # Under Slurm. They lie below those that Linux hands out itself.


class Hosts(NamedTuple):
    coordinator: str = ""  # HOST:PORT, where process 0 listens.
    processes: int = 1
    process: int = 0

    @classmethod
    def of(cls, coordinator: str | None, processes: int | None, process: int | None) -> Self:
        if (processes == 1 and not process) or (coordinator, processes, process) == (None,) * 3:
            return cls()
        if coordinator is None or processes is None or process is None:
            raise UsageError("several hosts need all of --coordinator, --processes and --process")
        if not 0 <= process < processes:
            raise UsageError(f"--process must be from 0 to {processes - 1}, not {process}")
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"--coordinator must read HOST:PORT, not {coordinator!r}")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            if process == 0:  # JAX would crash.
                socket.create_server(found[0][4], family=found[0][0]).close()
        except OSError as error:
            verb = "find" if process else "listen on"
            raise UsageError(f"process {process} cannot {verb} {coordinator}: {error}") from error
        return cls(coordinator, processes, process)

    def join(self) -> None:
        """Before anything else touches JAX. If a process is lost later, JAX aborts the others."""
        # On several CPU threads, XLA can start two collectives in another order on each host.
        os.environ["PJRT_NPROC"] = "1"
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM.
        jax.distributed.initialize(
            *self,
            cluster_detection_method="deactivate",
            coordinator_bind_address=self.coordinator,  # The default is every interface.
            initialization_timeout=JOINING_SECONDS,
            heartbeat_timeout_seconds=SILENT_SECONDS,
        )


def under_slurm() -> dict[str, str | int]:
    """The fields of `Hosts`, in a step of several tasks that `srun` has started."""
    variables = os.environ
    if (tasks := int(variables.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return {}
    first = _scontrol("hostnames", variables["SLURM_STEP_NODELIST"])[0]
    facts = dict(each.partition("=")[::2] for each in _scontrol("node", first))
    number = 16 * int(variables["SLURM_JOB_ID"]) + int(variables["SLURM_STEP_ID"])
    coordinator = f"{facts['NodeAddr']}:{PORTS[number % len(PORTS)]}"
    return Hosts(coordinator, tasks, int(variables["SLURM_PROCID"]))._asdict()


def _scontrol(*what: str) -> list[str]:
    return subprocess.check_output(["scontrol", "show", *what], text=True).split()


def agreed(number: int) -> int:
    """Process 0's."""
    return int(multihost_utils.broadcast_one_to_all(np.int32(number)))


def broadcast(message: bytes) -> bytes:
    """Process 0's."""
    if jax.process_count() == 1:
        return message
    length = int.from_bytes(_broadcast_part(len(message).to_bytes(8), 8))
    size = SHORT_BYTES if length <= SHORT_BYTES else LONG_BYTES
    parts = (_broadcast_part(message[at : at + size], size) for at in range(0, length, size))
    return b"".join(parts)[:length]


def _broadcast_part(part: bytes, size: int) -> bytes:
    words = np.frombuffer(part.ljust(size, b"\0"), np.uint32)
    return bytes(multihost_utils.broadcast_one_to_all(words).tobytes())
