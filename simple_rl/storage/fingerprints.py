"""Hashes of the files that a run depends on, so that a later change is noticed."""

import ast
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

Fingerprints = dict[str, str]  # By path.
INSTALLED: list[str | Path] = [
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
]


def of_data(paths: Iterable[Path]) -> Fingerprints:
    found = {}
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        found[str(path)] = f"{path.stat().st_size}:{digest}"
    return found


def of_code(paths: Iterable[str]) -> Fingerprints:
    """Comments and layout do not count."""
    return {
        path: hashlib.sha256(_statements(Path(path).read_bytes())).hexdigest()
        for path in paths
        if Path(path).is_file()
    }


def changed(old: Fingerprints, new: Fingerprints) -> list[str]:
    """The files that are new or differ. An old fingerprint may be only the start of one."""
    return [path for path, x in new.items() if path not in old or not x.startswith(old[path])]


def source_files(things: Iterable[object]) -> list[str]:
    """The user's own modules that define these objects, and those that they import from."""
    modules: dict[str, ModuleType] = {}
    waiting = [each for thing in things for each in (thing, *type(thing).__mro__)]
    while waiting:
        thing = waiting.pop()
        name = getattr(thing, "__module__", None) if callable(thing) else None
        module = thing if inspect.ismodule(thing) else sys.modules.get(str(name))
        path = str(getattr(module, "__file__", ""))
        own = path.endswith(".py") and not any(map(Path(path).is_relative_to, INSTALLED))
        if module and own and path not in modules:
            modules[path] = module
            waiting += vars(module).values()
    return sorted(modules)


def _statements(source: bytes) -> bytes:
    """Of a script that starts runs, only the definitions that do not: its budget may change."""
    try:
        body = ast.parse(source).body
    except SyntaxError:
        return source
    if any(map(_trains, body)):
        body = [x for x in body if isinstance(x, ast.ClassDef | ast.FunctionDef) and not _trains(x)]
    return "\n".join(map(ast.unparse, body)).encode()


def _trains(statement: ast.stmt) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(each) in ("train", "simple_rl.train") for each in calls)
