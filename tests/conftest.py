import os
import shutil
import tempfile

import pytest
from hypothesis import settings

# Before JAX is imported: a compile cache that all the tests and their subprocesses share.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="simple-rl-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE.name
# The tests' functions are tiny, so compiling is most of their cost, and these flags halve it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A tiny run that nothing disturbed. Copy it before changing it."""
    from tests.support import train_tiny

    run = tmp_path_factory.mktemp("finished") / "run"
    train_tiny(run)
    return run


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "a copy")
