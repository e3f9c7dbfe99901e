"""Reads gin files and bindings into one table, without touching gin's global bindings."""

import io
import math
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from simple_rl.core.errors import UsageError, suggestion
from simple_rl.storage import archive, migrate
from simple_rl.storage.directory import RunDirectory

PRESETS = Path(str(resources.files("simple_rl_configs")))
MAX_BYTES = 1_000_000  # Of all files together, each counted as often as it is included.
MAX_INCLUDES = 1_000
MAX_DEPTH = 32  # Of includes, and of values within values.
MAX_VALUES = 200_000  # After macros are expanded.

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Reference:
    """`@scope/name`, or with `call`, `@scope/name()`."""

    name: str
    call: bool


@dataclass(frozen=True)
class Macro:
    name: str


class Binding(NamedTuple):
    value: Any
    where: str  # File and line, for messages.
    ours: bool  # From a preset or a stored run, where a binding that goes unused is no mistake.
    folder: Path = Path()  # Of the file that it stands in.


class Import(NamedTuple):
    statement: config_parser.ImportStatement
    where: str
    folder: Path


@dataclass
class Config:
    bindings: dict[str, Binding] = field(default_factory=dict)  # By `scope/Name.parameter`.
    imports: list[Import] = field(default_factory=list)
    replaced: set[str] = field(default_factory=set)  # Named by references that were overridden.

    def value(self, key: str, default: Any = None) -> Any:
        return self.bindings[key].value if key in self.bindings else default


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.gin"))}


def preset_with(text: str) -> str:
    """A hint at the presets in which this stands, to end a message with."""
    found = [name for name, path in presets().items() if text in path.read_text(encoding="utf-8")]
    return f"; the preset {' or '.join(found)} has it" if found else ""


def read(sources: Sequence[Source], bindings: Sequence[str] = ()) -> Config:
    """Later sources win over earlier ones, and `bindings` over all of them."""
    reader = _Reader()
    for source in sources:
        reader.read_file(_locate(source), ())
    for text in bindings:
        reader.read_text(text, None, ())
    return reader.finish()


def read_stored(text: str) -> Config:
    """The config that a run's manifest holds."""
    reader = _Reader()
    reader.read_text(text, Path("run.json"), ())
    return reader.finish()


def literal(value: object) -> str:
    """A value as gin would read it."""
    match value:
        case Reference(name, call):
            return f"@{name}()" if call else f"@{name}"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case tuple():
            return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
        case dict():
            items = (f"{literal(key)}: {literal(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        case float() if math.isinf(value):
            return "1e999" if value > 0 else "-1e999"
    return repr(value)


def _locate(source: Source) -> Path:
    if isinstance(source, str) and source in presets():
        return presets()[source]
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source) == path.stem + ".gin" and path.stem in presets():
        return presets()[path.stem]
    raise UsageError(
        f"no preset or file is named {str(source)!r}{suggestion(path.stem, presets())}"
    )


class _Delegate(config_parser.ParserDelegate):  # type: ignore[misc]
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Reader:
    def __init__(self) -> None:
        self.config = Config()
        self.macros: dict[str, Binding] = {}
        self.used_macros: set[str] = set()
        self.bytes = self.files = self.values = 0

    def read_file(self, path: Path, includers: tuple[Path, ...]) -> None:
        self.bytes += path.stat().st_size
        self.files += 1
        if self.bytes > MAX_BYTES:
            raise UsageError(
                f"{path}: the config has {self.bytes:,} bytes; the limit is {MAX_BYTES:,}"
            )
        if self.files > MAX_INCLUDES:
            raise UsageError(f"{path}: the config includes more than {MAX_INCLUDES:,} files")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        if (run := RunDirectory(path.parent)).begun and path == run.config:
            text = migrate.config(text, archive.read_json(run.manifest)[1])
        self.read_text(text, path, (*includers, path.resolve()))

    def read_text(self, text: str, path: Path | None, includers: tuple[Path, ...]) -> None:
        folder = path.parent if path else Path()
        ours = path is not None and (folder == PRESETS or path.name == "run.json")
        for statement, where in _statements(text, path):
            match statement:
                case config_parser.IncludeStatement(filename=name):
                    self.read_file(_included(name, folder, includers, where), includers)
                case config_parser.ImportStatement():
                    self.config.imports.append(Import(statement, where, folder.resolve()))
                case config_parser.BindingStatement(scope, name, parameter, value):
                    scoped = f"{scope}/{name}" if scope else name
                    table = self.config.bindings if parameter else self.macros
                    key = f"{scoped}.{parameter}" if parameter else scoped
                    old = table.pop(key, None)  # The table stays in the order of precedence.
                    if old and isinstance(old.value, Reference):
                        self.config.replaced.add(old.value.name.rpartition("/")[2])
                    table[key] = Binding(value, where, ours, folder)

    def finish(self) -> Config:
        for key, binding in self.config.bindings.items():
            self.config.bindings[key] = binding._replace(value=self.expand(binding.value, binding))
        for name, macro in self.macros.items():
            if name not in self.used_macros:
                hint = suggestion(name, self.used_macros) or "; a setting reads Name.parameter"
                raise UsageError(f"{macro.where}: nothing uses the macro {name}{hint}")
        return self.config

    def expand(self, value: Any, binding: Binding, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise UsageError(
                f"{binding.where}: the value refers to itself, or is past the limits of "
                f"{MAX_DEPTH} levels and {MAX_VALUES:,} items"
            )
        match value:
            case Macro(name) if name not in self.macros:
                hint = suggestion(name, self.macros)
                raise UsageError(f"{binding.where}: the macro %{name} is not defined{hint}")
            case Macro(name):
                self.used_macros.add(name)
                return self.expand(self.macros[name].value, binding, depth + 1)
            case list() | tuple():
                return type(value)(self.expand(item, binding, depth + 1) for item in value)
            case dict():
                return dict(self.expand(item, binding, depth) for item in value.items())
        return value


def _included(name: str, folder: Path, includers: tuple[Path, ...], where: str) -> Path:
    beside = folder / name.replace("\\", "/")
    candidates = (beside, PRESETS / name, PRESETS / f"{name}.gin")
    found = [path for path in candidates if path.is_file()]
    if not found:
        hint = suggestion(
            name, (path.name for path in (*folder.glob("*.gin"), *presets().values()))
        )
        raise UsageError(f"{where}: {name!r} is neither beside this file nor a preset{hint}")
    # A user's `cartpole.gin` may include the preset of the same name.
    path = next((path for path in found if (path.resolve(),) != includers[-1:]), found[0])
    if path.resolve() in includers:
        cycle = " -> ".join(each.name for each in (*includers, path))
        raise UsageError(f"{where}: the includes form a cycle: {cycle}")
    if len(includers) >= MAX_DEPTH:
        raise UsageError(f"{where}: includes nest deeper than the limit of {MAX_DEPTH}")
    return path


def _statements(text: str, path: Path | None) -> Iterator[tuple[Any, str]]:
    def where(line: int | None) -> str:
        return f"{path}:{line}" if path else f"--set {text!r}"

    try:
        for statement in config_parser.ConfigParser(io.StringIO(text.rstrip() + "\n"), _Delegate()):
            yield statement, where(statement.location.line_num)
    except SyntaxError as error:
        raise UsageError(f"{where(error.lineno)}: {_explain(error)}") from error
    except tokenize.TokenError as error:
        raise UsageError(
            f"{where(error.args[1][0])}: a bracket or a quote is not closed"
        ) from error
    except (RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"{path or where(None)}: a value cannot be read: {error}") from error


def _explain(error: SyntaxError) -> str:
    """gin says little about the two commonest slips, so show the line as it should read."""
    line = (error.text or "").split("#")[0].strip()
    spellings = {"true": "True", "false": "False", "none": "None", "null": "None"}
    for word in re.findall(r"(?<![\w'\"./-])[A-Za-z]+(?![\w'\"./-])", line):
        if (right := spellings.get(word.lower(), word)) != word:
            return f"write {right}, not {word}: {line.replace(word, right)}"
    key, _, value = (part.strip() for part in line.partition("="))
    if re.search("[\u2018\u2019\u201c\u201d]", value):
        return f"quotes must be straight, not curly: {line}"
    if re.fullmatch(r"\w+\(\)", value) or key.endswith((".model", ".policy", ".learner")):
        return f"a reference begins with @: {key} = @{value.removesuffix('()')}()"
    if re.fullmatch(r"[A-Za-z./~][^'\"]*", value):
        return f"text needs quotes: {key} = {value!r}"
    if bare := re.search(r"[\[({,:]\s*([A-Za-z][\w./-]*)\s*[\])},:]", value):
        return f"text needs quotes: write {bare[1]!r}, not {bare[1]}"
    return f"{error.msg.splitlines()[0]} Cannot read: {line[:200]}"
