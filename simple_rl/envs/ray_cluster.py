"""Envs as actors on a Ray cluster. Ray places them, ships their code and notices their loss."""

import dataclasses
import glob
import logging
import math
import os
import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from simple_rl.core.errors import Interrupted, UsageError, missing_extra
from simple_rl.core.signals import stop
from simple_rl.envs.making import Env
from simple_rl.envs.server import EnvServer
from simple_rl.envs.transport import Lost, NoRoom, Transport, decoded, encoded

os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # The signals are ours.
try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise missing_extra("--ray", "ray") from error

CONNECTING_SECONDS, PLACING_SECONDS = 40, 15
NOT_SHIPPED = [".git", ".venv*", "venv", "__pycache__"]


class Cluster:
    def __init__(self, address: str, settings: Env) -> None:
        self._address, self._shipped = address, _code_folder(settings)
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
        """The most envs that the living nodes could hold. Other jobs may leave room for fewer."""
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
        return Actor(settings)

    def close(self) -> None:
        if self._ours:
            ray.shutdown()

    def _connect(self) -> None:
        """Ray itself would try a wrong address for many minutes."""
        address, joined = self._address, Future[None]()
        code: dict[str, Any] = {
            "py_modules": [str(Path(__file__).parents[1])],
            "excludes": NOT_SHIPPED + (_runs_in(self._shipped) if self._shipped else []),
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


class _RayServer(EnvServer):
    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, self._leave)

    def _leave(self, *_: object) -> None:
        """The node is being shut down. Ray's own SystemExit would pass for the env's."""
        raise Interrupted


class Actor(Transport):
    def __init__(self, settings: Env) -> None:
        resources = {name: x for name, x in (settings.resources or {}).items() if x}
        custom = {name: x for name, x in resources.items() if name not in ("CPU", "GPU", "memory")}
        options = {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0)}
        options |= {"memory": resources["memory"]} if "memory" in resources else {}
        self._settings, self._group = settings, _reserved(resources) if resources else None
        strategy = PlacementGroupSchedulingStrategy(self._group) if self._group else "SPREAD"
        remote: Any = ray.remote(_RayServer)
        placed = remote.options(**options, resources=custom, scheduling_strategy=strategy)
        self._actor: Any = placed.remote()

    def send(self, method: str, argument: Any) -> None:
        self._reply = self._actor.reply.remote(encoded(method, argument))

    def ready(self, seconds: float) -> bool:
        return bool(ray.wait([self._reply], timeout=seconds)[0])

    def receive(self) -> Any:
        try:
            return decoded(ray.get(self._reply))
        except ray.exceptions.RayError as error:
            stop.check()
            raise Lost(f"its actor was lost: {error}") from error

    def close(self) -> None:
        if self._actor:
            with suppress(ray.exceptions.RayError):
                if ray.wait([self._reply], timeout=self._settings.patience)[0]:
                    self.send("close", None)
                    ray.wait([self._reply], timeout=self._settings.grace_seconds)
                ray.kill(self._actor)
                if self._group:
                    ray.util.remove_placement_group(self._group)
            self._actor = None


def _reserved(resources: dict[str, float]) -> Any:
    """A placement group. An actor that asked for the resources itself would wait for ever."""
    group = ray.util.placement_group([resources])
    if not group.wait(PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        raise NoRoom(f"no node of the Ray cluster has had {resources} free for {PLACING_SECONDS} s")
    return group


def _runs_in(folder: Path) -> list[str]:
    """As patterns of `.gitignore`."""
    runs = (manifest.parent.relative_to(folder) for manifest in folder.glob("**/run.json"))
    return [f"/{glob.escape(run.as_posix())}/" for run in runs if (folder / run / "lock").exists()]


def _code_folder(settings: Env) -> Path | None:
    """That of the env's file, or the working one if the env's module lies in it."""
    module = (settings.id or "").rpartition(":")[0]
    if module.endswith(".py"):
        return Path(module).parent
    top = module.partition(".")[0]
    local = top and (Path(top).is_dir() or Path(f"{top}.py").is_file())
    return Path.cwd() if local else None
