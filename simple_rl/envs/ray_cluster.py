"""Envs as actors on a Ray cluster. Ray places them, ships their code and notices their loss."""

import dataclasses
import logging
import math
import os
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from simple_rl.core.errors import UsageError, missing_extra
from simple_rl.core.signals import stop
from simple_rl.envs.making import Env
from simple_rl.envs.server import EnvServer
from simple_rl.envs.transport import Lost, NoRoom, Transport, decoded, encoded

os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # The signals are ours.
try:
    import ray
except ImportError as error:
    raise missing_extra("--ray", "ray") from error

log = logging.getLogger(__name__)
CONNECTING_SECONDS, PLACING_SECONDS = 40, 15
NOT_SHIPPED = [
    ".git",
    ".venv*",
    "venv",
    "__pycache__",
    "runs",
    "*.shard",
    "*.safetensors",
    "*.tfevents.*",
]


class Cluster:
    def __init__(self, address: str, settings: Env) -> None:
        self._address, self._shipped = address, _code_folder(settings)
        self.actors: list[Actor] = []
        self._ours = not ray.is_initialized()
        if self._ours:
            self._connect()

    def settings_there(self, settings: Env) -> Env:
        """An actor works in its node's copy of the folder that was shipped."""
        file, _, name = (settings.id or "").rpartition(":")
        if self._ours and file.endswith(".py"):
            return dataclasses.replace(settings, id=f"{Path(file).name}:{name}")
        return settings

    def room(self, resources: dict[str, float]) -> float:
        """How many envs the living nodes could hold, if they held nothing else."""
        wanted = {name: amount for name, amount in resources.items() if amount}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        fitting = (
            min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items())
            for node in nodes
        )
        return sum(fitting) if wanted else math.inf

    def transport(self, settings: Env) -> Transport:
        if not self.room(resources := settings.resources or {}):
            raise NoRoom(
                f"no node of the Ray cluster has Env.resources = {resources}; together they have "
                f"{ {name: x for name, x in ray.cluster_resources().items() if ':' not in name} }"
            )
        return Actor(self, settings)

    def close(self) -> None:
        if self._ours:
            ray.shutdown()

    def _connect(self) -> None:
        """Ray itself would try a wrong address for many minutes."""
        address, joined = self._address, Future[None]()
        code: dict[str, Any] = {
            "py_modules": [str(Path(__file__).parents[1])],
            "excludes": NOT_SHIPPED,
        }
        code |= {"working_dir": str(self._shipped)} if self._shipped else {}

        def join() -> None:
            try:
                if address != "auto":
                    place = urlsplit(address if "//" in address else f"//{address}")
                    if not (place.hostname and place.port):
                        raise ValueError("write it as HOST:PORT, or as auto")
                    socket.create_connection((place.hostname, place.port), 10).close()
                ray.init(address, runtime_env=code, logging_level=logging.ERROR)
                joined.set_result(None)
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()
        try:
            joined.result(CONNECTING_SECONDS)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or "it does not answer as Ray does"
            raise UsageError(f"cannot join a Ray cluster at {address}: {cause}") from error


class Actor(Transport):
    def __init__(self, cluster: Cluster, settings: Env) -> None:
        resources = settings.resources or {}
        custom = {name: x for name, x in resources.items() if name not in ("CPU", "GPU", "memory")}
        options = {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0)}
        options |= {"memory": resources["memory"]} if "memory" in resources else {}
        remote: Any = ray.remote(EnvServer)
        self._actor = remote.options(
            **options, resources=custom, scheduling_strategy="SPREAD"
        ).remote()
        self._cluster, self._resources, self._settings = cluster, resources, settings
        self._waiting_since: float | None = time.monotonic()  # For its place.
        cluster.actors.append(self)

    def send(self, method: str, argument: Any) -> None:
        self._reply = self._actor.reply.remote(encoded(method, argument))

    def ready(self, seconds: float) -> bool:
        if ray.wait([self._reply], timeout=seconds)[0]:
            self._waiting_since = None
            return True
        if self._waiting_since and time.monotonic() > self._waiting_since + PLACING_SECONDS:
            self._waiting_since = time.monotonic()
            if len(self._cluster.actors) > self._cluster.room(self._resources):
                raise NoRoom(f"the Ray cluster has lost its nodes with {self._resources}")
            log.info("waiting for Ray to start an env")
        return False

    def receive(self) -> Any:
        try:
            return decoded(ray.get(self._reply))
        except ray.exceptions.RayError as error:
            stop.check()
            raise Lost(f"its actor was lost: {error}") from error

    def close(self) -> None:
        if self in self._cluster.actors:
            self._cluster.actors.remove(self)
            with suppress(ray.exceptions.RayError):
                if ray.wait([self._reply], timeout=self._settings.patience)[0]:
                    self.send("close", None)
                    ray.wait([self._reply], timeout=self._settings.grace_seconds)
                ray.kill(self._actor)


def _code_folder(settings: Env) -> Path | None:
    """That of the env's file, or the working one if the env's module lies in it."""
    module = (settings.id or "").rpartition(":")[0]
    if module.endswith(".py"):
        return Path(module).parent
    top = module.partition(".")[0]
    local = top and (Path(top).is_dir() or Path(f"{top}.py").is_file())
    return Path.cwd() if local else None
