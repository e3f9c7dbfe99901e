"""What a run is: its config and its spaces."""

from dataclasses import asdict, dataclass
from typing import Any

from simple_rl.storage import archive, files
from simple_rl.storage.directory import RunDirectory


@dataclass(frozen=True)
class Manifest:
    """`run.json`. It has the config as it was last accepted, since users may edit `config.gin`."""

    config: str
    n_epochs: int
    import_folders: list[str]
    spaces: dict[str, Any]
    time_limit: int | None
    log: dict[str, Any] | None = None  # Of a plant's log: its rows' spacing, and what was read.

    @classmethod
    def read(cls, directory: RunDirectory) -> "Manifest":
        return cls(**archive.read_json(directory.manifest))

    def write(self, directory: RunDirectory) -> None:
        """The manifest marks the folder as a run, so a new one gets it first; else it goes last."""
        record = {name: value for name, value in asdict(self).items() if value or name != "log"}
        contents = {
            directory.config: self.config.encode(),
            directory.manifest: archive.json_bytes(record),
        }
        for path in contents if directory.begun else reversed(contents):
            files.write_if_changed(path, contents[path])
