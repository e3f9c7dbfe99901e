"""A Ray cluster on this machine, for the tests and the benchmark.

Ray calls outside addresses as it starts, so it and whatever talks to it run in a network namespace
that has only a loopback interface.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def isolated(command: Sequence[Any], **options: Any) -> subprocess.CompletedProcess[str]:
    """With process ids of its own too, so that nothing that it starts can outlive it."""
    apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    apart += ["--map-root-user"] * bool(os.geteuid())
    script = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *map(str, command)]
    return subprocess.run([*apart, *script], env=os.environ | VARIABLES, text=True, **options)


def why_not() -> str:
    """What keeps this machine from making the namespace, if anything does."""
    try:
        tried = isolated(["true"], capture_output=True)
    except FileNotFoundError as error:
        return str(error)
    return tried.stderr.strip() or "unshare failed" if tried.returncode else ""


@contextmanager
def started(*nodes: dict[str, float]) -> Iterator[Any]:
    """A node for each set of custom resources. The first is the head."""
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        raise RuntimeError("start Ray only inside `isolated`")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for number, resources in enumerate(nodes):
            head = {"include_dashboard": False} if number == 0 else {}
            cluster.add_node(num_cpus=1, resources=resources, object_store_memory=10**8, **head)
        yield cluster
    finally:
        cluster.shutdown()
