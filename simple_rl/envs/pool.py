"""A pool of copies of the real env. It runs jobs on them, and again where a copy was lost."""

import dataclasses
import functools
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

from simple_rl.core.errors import UsageError
from simple_rl.core.machine import refuse_on_windows
from simple_rl.core.signals import stop
from simple_rl.envs import making
from simple_rl.envs.client import EnvClient
from simple_rl.envs.making import Env, EnvError, Factory
from simple_rl.envs.transport import InProcess, Lost, NoRoom, Transport, Worker

log = logging.getLogger(__name__)
MOST_LOSSES = 3  # Of a repeatable env's process, in a row. Each is made good unasked.

Result = TypeVar("Result")
# Called again after a failure, it goes on from what it had finished. It yields None for progress
# that a failure would undo.
Job = Callable[[EnvClient], Iterator[Result]]


class EnvPool:
    """Workers only step envs. Actions are chosen here, so no result depends on the workers."""

    def __init__(
        self, settings: Env, factory: Factory | None = None, ray: str | None = None
    ) -> None:
        refuse_on_windows("stepping an env")
        self.settings, self._factory, self._stack = settings, factory, ExitStack()
        self._transport: Callable[[], Transport] = functools.partial(Worker, settings)
        self._room, self.remote, self._here = math.inf, bool(ray), False
        self.clients: list[EnvClient] = []
        self._made: list[EnvClient] = []  # Also those that were dropped, and the spare.
        self._load_controller: Callable[[], Any] | None = None
        if factory is None:
            making.check_named(settings, registered=False)
        if settings.in_process and (ray or settings.step_seconds):
            raise UsageError("Env.in_process cannot go with --ray or Env.step_seconds")
        try:
            stop.closers.append(self.close_envs)
            self._stack.callback(stop.closers.remove, self.close_envs)
            self._there = self._join(ray) if ray else settings
            self._here = settings.in_process or bool(factory and not (ray or settings.step_seconds))
            first = self._client()
            self.clients = [first]
            self.spaces = first.describe()
        except BaseException:
            self.close()
            raise

    def _join(self, address: str) -> Env:
        from simple_rl.envs.ray_cluster import Cluster

        cluster = self._stack.enter_context(closing(Cluster(address, self.settings)))
        self._transport = functools.partial(cluster.transport, self.settings)
        self._room = cluster.room(self.settings.resources or {})
        return cluster.settings_there(self.settings)

    def _client(self, kwargs: dict[str, Any] | None = None) -> EnvClient:
        transport = InProcess if self._here else self._transport
        there = dataclasses.replace(self._there, kwargs=self._there.kwargs | (kwargs or {}))
        client = EnvClient(transport, making.maker(there, self._factory), self.settings)
        self._made.append(client)
        if self._load_controller:
            client.attach(self._load_controller)
        return client

    def attach(self, load_controller: Callable[[], Any]) -> None:
        """Each copy of the env gets a copy of the controller."""
        self._load_controller = load_controller
        for client in self._made:
            client.attach(load_controller)

    @contextmanager
    def variant(self, kwargs: dict[str, Any]) -> Iterator[EnvClient]:
        """A further copy, made with these arguments over `Env.kwargs`."""
        with closing(self._client(kwargs)) as client:
            yield client

    @property
    def steps(self) -> int:
        return sum(client.steps for client in self._made)

    @functools.cached_property
    def spare(self) -> EnvClient | None:
        """A further copy, if there can be one, so that the others may stay where they stand."""
        if not self.settings.repeatable or self.settings.in_process:
            return None
        if len(self.clients) >= self._room:
            return None
        spare = self._client()
        try:
            spare.describe()
        except (EnvError, NoRoom) as error:
            log.info("no further copy of the env could be made: %s", error)
            return None
        if self._here and spare.identity == self.clients[0].identity:
            self._made.remove(spare)  # The factory gave the same env again, so it stays open.
            return None
        return spare

    def widen(self, count: int) -> None:
        """To so many copies, as far as there is room for them."""
        count = 1 if self.settings.in_process else int(min(count, self._room))
        if count > 1 and self._here:
            self._here = False
            self.clients.pop().close()
        while len(self.clients) < count:
            self.clients.append(self._client())

    def run(
        self, jobs: Sequence[Job[Result]], on: EnvClient | None = None
    ) -> Generator[Result, None, None]:
        """What the jobs yield, as it comes. Each client begins with the job of its own number."""
        waiting = deque(jobs)
        while waiting and len(self.clients) > 1 and not on:
            yield from self._side_by_side(waiting)
        for job in waiting:
            yield from self.retrying(job, on or self.clients[0])

    def goal_reward(self, achieved: Any, desired: Any) -> Any:
        """The rewards and terminations of these pairs of goals, by the env's own rules."""
        [found] = self.run([lambda env: iter([env.goal_reward(achieved, desired)])])
        return found

    def retrying(self, job: Job[Result], env: EnvClient) -> Iterator[Result]:
        """The job, on an env that is made anew after each failure that may be retried."""
        failures, retries = 0, self.settings.retries
        while True:
            try:
                for result in job(env):
                    failures *= result is None
                    yield result
                return
            except EnvError as error:
                failures += 1
                unasked = isinstance(error, Lost) and self.settings.repeatable
                if failures > max(retries, MOST_LOSSES * unasked):
                    raise
                log.warning("%s\nMaking the env anew, for retry %d", error, failures)
                env.close()

    def _side_by_side(self, waiting: deque[Job[Result]]) -> Iterator[Result]:
        """A copy that finds no room any more puts its job back, and is dropped."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work(env: EnvClient, job: Job[Result] | None) -> None:
            try:
                while job:
                    for result in self.retrying(job, env):
                        results.put(result)
                        if env.abandoned_at < math.inf:
                            return
                    job = _take(waiting)
                results.put(_FINISHED)
            except NoRoom as error:
                assert job is not None
                waiting.append(job)
                self.clients.remove(env)
                self._room = len(self.clients)
                results.put(_FINISHED if self.clients else error)
            except BaseException as error:
                results.put(error)

        envs = self.clients[: len(waiting)]
        pairs = [(env, waiting.popleft()) for env in envs]
        threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in pairs]
        for thread in threads:
            thread.start()
        try:
            for _ in threads:
                while (result := results.get()) is not _FINISHED:
                    if isinstance(result, BaseException):
                        raise result
                    yield result
        except BaseException:
            for env in envs:
                env.abandoned_at = time.monotonic()
            raise
        finally:
            for thread in threads:
                thread.join()

    def close(self) -> None:
        with self._stack:
            self.close_envs()

    def close_envs(self) -> None:
        """Each is made anew if it is needed again."""
        with ThreadPoolExecutor(max(len(self._made), 1)) as threads:
            for client in self._made:
                if self._here:  # In this thread, which may be the one that made it.
                    client.close()
                else:
                    threads.submit(client.close)


class PoolCache:
    """Keeps the env that was opened last, so that one made to see its spaces is not made twice."""

    def __init__(self, factory: Factory | None = None, ray: str | None = None) -> None:
        self.factory, self._ray = factory, ray
        self._envs: EnvPool | None = None

    def __call__(self, settings: Env) -> EnvPool:
        # By their text, since arrays among the arguments have no plain ==.
        if self._envs is None or repr(self._envs.settings) != repr(settings):
            self.close()
            self._envs = EnvPool(settings, self.factory, self._ray)
        return self._envs

    @property
    def copies(self) -> int:
        """Of the env that is open, if it came as a vector env."""
        return self._envs.spaces.copies if self._envs else 1

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs:
            envs.close()


_FINISHED = object()


def _take(waiting: deque[Job[Result]]) -> Job[Result] | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None
