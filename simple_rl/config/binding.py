"""Builds the objects that a config describes, and finds its mistakes on the way."""

import dataclasses
import functools
import importlib
import importlib.util  # gin uses it without importing it.
import inspect
import logging
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gin
import pydantic

from simple_rl.config.parsing import (
    MAX_DEPTH,
    Binding,
    Config,
    Reference,
    literal,
    preset_with,
    read,
)
from simple_rl.core.errors import UsageError, suggestion
from simple_rl.storage import migrate

log = logging.getLogger(__name__)
Target = Callable[..., Any]
VALIDATION = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


class Builder:
    """Resolves references as gin does, but against one config, so two runs never meet.

    A name is one of `known`, or something in a module that the config imports, or
    something registered with gin.
    """

    def __init__(
        self, config: Config, known: Mapping[str, Any], folders: Sequence[Path] = ()
    ) -> None:
        self.in_force: dict[str, str] = {}  # Every value that went into something, as gin text.
        self.imports = list(dict.fromkeys(each.statement.format() for each in config.imports))
        self.folders: list[Path] = []  # Where the imported modules lie, if not installed.
        self._names = dict(known)
        self._built_in = [target for target in known.values() if callable(target)]
        self._built: list[tuple[str, Target]] = []
        self._used: set[str] = set()
        for statement, where, beside in config.imports:
            places = [beside, *folders, Path.cwd()]
            with _importing_from(places):
                self._names[statement.bound_name()] = _import(statement, where)
            top = statement.module.partition(".")[0]
            found = [x for x in places if (x / f"{top}.py").exists() or (x / top).is_dir()]
            self.folders += [folder for folder in found[:1] if folder not in self.folders]
        self._bindings, self._replaced = config.bindings, config.replaced
        self._targets = {key: self._target_of(key) for key in config.bindings}

    def build(self, reference: Reference, scope: str = "", where: str = "", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{where}: @{reference.name} refers to itself")
        own_scope, _, name = reference.name.rpartition("/")
        scope = own_scope or scope
        target = self._find(name, where)
        self._built.append((scope, target))
        prefix = f"{scope}/{name}" if scope else name
        arguments, bound = {}, self._bound(target, scope)
        for parameter, binding in bound.items():
            value = self._evaluate(binding.value, scope, binding.where, depth)
            arguments[parameter] = _validated(value, target, f"{prefix}.{parameter}", binding)
            shown = binding.value if _has_reference(binding.value) else arguments[parameter]
            self.in_force[f"{prefix}.{parameter}"] = literal(shown)
        arguments = _shielded(target, prefix, arguments)
        if not reference.call:
            return functools.partial(target, **arguments) if arguments else target
        try:
            return target(**arguments)
        except (TypeError, ValueError) as error:
            users = [each.where for each in bound.values() if not each.ours]
            raise UsageError(f"{[where, *users][-1]}: {prefix} is wrong: {error}") from error

    def check_all_used(self) -> None:
        """A user's binding that went into nothing is a mistake, which gin lets pass."""
        scopes = {prefix for scope, _ in self._built for prefix in _prefixes(scope)}
        for key, binding in self._bindings.items():
            scope, name, parameter = _split(key)
            misspelled = scope not in scopes and suggestion(scope, scopes)
            if key in self._used or (binding.ours and not misspelled):
                continue
            homes = [home for home, target in self._built if target is self._targets[key]]
            if scope not in scopes:
                hint = suggestion(scope, scopes)
                raise UsageError(f"{binding.where}: nothing runs in the scope {scope}{hint}")
            if homes:
                right = f"{homes[0]}/{name}.{parameter}".lstrip("/")
                raise UsageError(f"{binding.where}: {key} has no effect; did you mean {right}?")
            message = f"{binding.where}: {key} has no effect, as nothing refers to @{name}"
            if name not in self._replaced:
                raise UsageError(message + preset_with(f"@{name}("))
            log.warning(message)  # A config may keep the settings of a part that it swaps out.

    def _bound(self, target: Target, scope: str) -> dict[str, Binding]:
        """Defaults, then bindings from the widest scope to the narrowest."""
        bound = {name: Binding(value, "default", True) for name, value in _defaults(target).items()}
        winners: dict[str, str] = {}
        for prefix in _prefixes(scope):
            for key in self._bindings:
                if self._targets[key] is target and _split(key)[0] == prefix:
                    self._check_override(winners.get(_split(key)[2]), key)
                    winners[_split(key)[2]] = key
        self._used.update(winners.values())
        return bound | {parameter: self._bindings[key] for parameter, key in winners.items()}

    def _check_override(self, wide: str | None, narrow: str) -> None:
        """The narrower scope wins, which would let a preset beat the user in silence."""
        if wide and self._bindings[narrow].ours and not self._bindings[wide].ours:
            where = self._bindings[wide].where
            raise UsageError(f"{where}: a preset overrides {wide}; did you mean {narrow}?")

    def _evaluate(self, value: Any, scope: str, where: str, depth: int) -> Any:
        match value:
            case Reference():
                return self.build(value, scope, where, depth + 1)
            case list() | tuple():
                return type(value)(self._evaluate(item, scope, where, depth) for item in value)
            case dict():
                return {key: self._evaluate(value[key], scope, where, depth) for key in value}
        return value

    def _target_of(self, key: str) -> Target:
        _, name, parameter = _split(key)
        where = self._bindings[key].where
        target = self._find(name, where)
        parameters = inspect.signature(target).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if parameter not in parameters and not takes_any:
            elsewhere = [
                f"{other.__name__}.{parameter}"
                for other in self._built_in
                if isinstance(other, type) and parameter in inspect.signature(other).parameters
            ]
            renamed = migrate.SETTINGS.get(f"{name}.{parameter}")
            hint = suggestion(renamed or parameter, parameters) or suggestion(key, elsewhere)
            raise UsageError(f"{where}: {name} has no setting {parameter}{hint}")
        return target

    def _find(self, name: str, where: str) -> Target:
        first, *rest = name.split(".")
        try:
            found: Target = functools.reduce(getattr, rest, self._names[first])
        except (KeyError, AttributeError):
            try:
                found = _registered(name)
            except (KeyError, ValueError):
                inside = [f"{first}.{each}" for each in dir(self._names.get(first))] if rest else []
                hint = suggestion(name, inside if first in self._names else self._names)
                if rest and first not in self._names:
                    hint = f"; if {first} is a module, the config needs the line `import {first}`"
                    hint += f", in a file or as --set 'import {first}'"
                raise UsageError(f"{where}: nothing is named {name}{hint}") from None
        if not callable(found):
            raise UsageError(f"{where}: {name} is neither a function nor a class")
        return found


def part(name: str, default: Any) -> Any:
    """A dataclass field that holds another configurable: unless bound, it is `@name()`."""
    return dataclasses.field(default=default, metadata={"reference": Reference(name, call=True)})


def function(name: str, default: Any) -> Any:
    """A dataclass field that holds a function: unless bound, it is `@name`."""
    return dataclasses.field(default=default, metadata={"reference": Reference(name, call=False)})


def _defaults(target: Target) -> dict[str, Any]:
    """A dataclass's defaults are recorded with the run, so that it outlives a change to them."""
    if not dataclasses.is_dataclass(target):
        return {}
    defaults = {}
    for field in dataclasses.fields(target):
        value = field.default_factory() if callable(field.default_factory) else field.default
        value = field.metadata.get("reference", value)
        if field.init and isinstance(value, Reference | int | float | str | tuple | dict | None):
            defaults[field.name] = value
    return defaults


def _validated(value: Any, target: Target, key: str, binding: Binding) -> Any:
    """As a dataclass's annotation holds it: 1 as 1.0, 1e3 as 1000, a list as a tuple."""
    if not dataclasses.is_dataclass(target) or binding.where == "default":
        return value
    kind = typing.get_type_hints(target, include_extras=True).get(_split(key)[2], Any)
    try:  # In a list, since pydantic takes no config for a bare dataclass.
        [valid] = pydantic.TypeAdapter(list[kind], config=VALIDATION).validate_python([value])  # type: ignore[valid-type]
        if not isinstance(value, bool | str) or type(valid) is type(value):
            return valid
        demand = f"should be of the type {type(valid).__name__}"
    except pydantic.ValidationError as error:
        demand = ", or ".join(dict.fromkeys(x["msg"].partition(" ")[2] for x in error.errors()))
        demand += ", written @Name()" * ("instance of" in demand)
    raise UsageError(f"{binding.where}: {key} {demand}, not {literal(binding.value)[:200]}")


def _shielded(target: Target, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """gin would fill in its global bindings, which no stored config has. Defaults keep them out."""
    try:
        bound = gin.get_bindings(target, resolve_references=False)
    except (ValueError, TypeError):  # It is not registered with gin.
        return arguments
    parameters, defaults = inspect.signature(target).parameters, {}
    for parameter in sorted(bound.keys() - arguments.keys()):
        message = f"gin's global binding of {name}.{parameter} is not read; put it in the config"
        if parameter not in parameters or parameters[parameter].default is inspect.Parameter.empty:
            raise UsageError(message)
        log.warning(message)
        defaults[parameter] = parameters[parameter].default
    return defaults | arguments


def _registered(name: str) -> Target:
    target: Target = gin.get_configurable(name)
    return target


def _has_reference(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_reference, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Reference)


def _split(key: str) -> tuple[str, str, str]:
    scope, _, rest = key.rpartition("/")
    name, _, parameter = rest.rpartition(".")
    return scope, name, parameter


def _prefixes(scope: str) -> list[str]:
    parts = scope.split("/") if scope else []
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


def _import(statement: Any, where: str) -> Any:
    try:
        module = importlib.import_module(statement.module)
    except Exception as error:
        raise UsageError(f"{where}: cannot import {statement.module}: {error!r}") from error
    return module if statement.alias or statement.is_from else sys.modules[statement.bound_name()]


@contextmanager
def _importing_from(folders: list[Path]) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = before


def overridden(settings: Any, bindings: Sequence[str]) -> Any:
    """A dataclass of settings, with these bindings of it applied."""
    config, name = read([], bindings), type(settings).__name__
    builder = Builder(config, {name: type(settings)})
    given = builder.build(Reference(name, call=True))
    builder.check_all_used()
    names = [key.removeprefix(f"{name}.") for key in config.bindings if key.startswith(f"{name}.")]
    return dataclasses.replace(settings, **{each: getattr(given, each) for each in names})
