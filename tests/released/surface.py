"""Lists what is public, a line for each thing. Run under a release, it writes that release's list.

python tests/released/surface.py RUN > tests/released/surface.txt
"""

import dataclasses
import inspect
import json
import sys

from click.testing import CliRunner
from simple_rl_cli.commands import program

import simple_rl
from simple_rl import extend
from simple_rl.run.settings import KNOWN


def surface(run):
    """`run` is any run whose env can be made."""
    return sorted({*_python(run), *_commands(), *_gin(), *_json_keys(run)})


def _python(run):
    for module in (simple_rl, extend):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    policy = simple_rl.load_policy(run)
    yield from _signature("a loaded policy", policy.__call__)
    yield from _signature("a loaded policy.reset", policy.reset)
    restarter = simple_rl.Restarter("mode", f"{run}/checkpoints", 1)
    for name, made in {"a loaded policy": policy, "a Restarter": restarter}.items():
        yield from (f"{name}: has {each}" for each in vars(made) if not each.startswith("_"))


def _described(name, thing):
    yield f"{name}: exists"
    if not inspect.isclass(thing):
        yield from _signature(name, thing)
        return
    if issubclass(thing, BaseException):
        yield from (f"{name}: is a {base.__name__}" for base in thing.__mro__[1:-2])
        yield f"{name}: exits with {thing.exit_code}"
        return
    yield f"{name}: subclasses must define {sorted(getattr(thing, '__abstractmethods__', ()))}"
    if issubclass(thing, tuple):
        yield f"{name}: unpacks as {thing._fields}"
    if not inspect.isabstract(thing):
        yield from _signature(name, thing)
    for member in sorted({*dir(thing)} - {*dir(tuple)}):
        if not member.startswith("_"):
            yield f"{name}: has {member}"
            method = getattr(thing, member)
            if inspect.isfunction(method) and method.__module__.startswith("simple_rl"):
                yield from _signature(f"{name}.{member}", method)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name}: requires {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters):
        where = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        yield f"{name}: takes {each.name} {where}{_default(each.default)}"


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    plain = isinstance(value, int | float | str | tuple | None)
    return f" = {value!r}" if plain else f" = a {type(value).__name__}"


def _commands():
    for name, command in program.commands.items():
        options = [each.to_info_dict() for each in command.params]
        yield f"simple-rl {name}: requires {[x['opts'][0] for x in options if x['required']]}"
        for each in options:
            form = "a flag" if each.get("is_flag") else f"a {each['type']['param_type']}"
            repeats = ", repeatable" * (each["multiple"] or each["nargs"] == -1)
            for spelling in each["opts"]:
                yield f"simple-rl {name}: {spelling} is {form}{repeats}{_default(each['default'])}"


def _gin():
    for name, target in KNOWN.items():
        yield f"gin: @{name}"
        if callable(target):
            fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
            parts = {x.name: x.metadata["reference"].name for x in fields if x.metadata}
            for each in inspect.signature(target).parameters.values():
                default = (
                    f" = @{parts[each.name]}" if each.name in parts else _default(each.default)
                )
                yield f"gin: {name}.{each.name}{default}"
    # A preset's results hang on its values. Those that it shares with `base` are listed once.
    base = {*_printed("configs", "base").splitlines()}
    for line in _printed("configs").splitlines():
        name = line.split()[0]
        own = {*_printed("configs", name).splitlines()} - (set() if name == "base" else base)
        yield from (f"preset {name}: {binding}" for binding in own if binding)


def _json_keys(run):
    for command in (["status"], ["evaluate", "--episodes=1"]):
        for key, value in json.loads(_printed(*command, str(run), "--json")).items():
            yield f"simple-rl {command[0]} --json: {key} is a {type(value).__name__}"


def _printed(*arguments):
    result = CliRunner().invoke(program, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


if __name__ == "__main__":
    print("\n".join(surface(sys.argv[1])))
