"""What a run is: its config and its spaces."""

from dataclasses import asdict, dataclass, field
from typing import Any

from simple_rl.storage import archive, files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.fingerprints import Fingerprints

VERSION = 3


@dataclass(frozen=True)
class Manifest:
    """`run.json`. It has the config as it was last accepted, since users may edit `config.gin`."""

    config: str
    n_epochs: int
    import_folders: list[str]
    spaces: dict[str, Any]
    time_limit: int | None
    log: dict[str, Any] | None = None  # Of a plant's log: its rows' spacing, and what was read.
    # Of the files behind the run: its `data`, its `env`, and its `rules` for rewards and ends.
    inputs: dict[str, Fingerprints] = field(default_factory=dict)
    version: int = VERSION  # In which it was read.

    @classmethod
    def read(cls, directory: RunDirectory) -> "Manifest":
        record = archive.read_json(directory.manifest)
        if "inputs" not in record:  # Up to version 2, only a log's sizes were kept.
            sizes = (record.get("log") or {}).pop("sizes", None)
            data = {"data": {path: f"{size}:" for path, size in sizes.items()}} if sizes else {}
            record |= {"inputs": data, "version": 2}
        return cls(**record)

    def write(self, directory: RunDirectory) -> None:
        """The manifest marks the folder as a run, so a new one gets it first; else it goes last."""
        record = {name: value for name, value in asdict(self).items() if value or name != "log"}
        del record["version"]
        contents = {
            directory.config: self.config.encode(),
            directory.manifest: archive.json_bytes(record, VERSION),
        }
        for path in contents if directory.begun else reversed(contents):
            files.write_if_changed(path, contents[path])
