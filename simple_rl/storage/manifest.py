"""What a run is: its config and its spaces."""

from dataclasses import asdict, dataclass
from typing import Any

from simple_rl.storage import archive, files, migrate
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.fingerprints import Fingerprints


@dataclass(frozen=True)
class Manifest:
    """`run.json`. It has the config as it was last accepted, since users may edit `config.gin`."""

    spaces: dict[str, Any]
    time_limit: int | None
    log: dict[str, Any] | None  # Of a plant's log: its columns, its period, and what was read.
    # Of the files behind the run: its `data`, its `env`, and its `rules` for rewards and ends.
    inputs: dict[str, Fingerprints]
    config: str
    n_epochs: int
    import_folders: list[str]

    @classmethod
    def read(cls, directory: RunDirectory) -> "Manifest":
        return cls(**migrate.manifest(*archive.read_json(directory.manifest)))

    def write(self, directory: RunDirectory) -> None:
        """The manifest marks the folder as a run, so a new one gets it first; else it goes last."""
        contents = {
            directory.config: self.config.encode(),
            directory.manifest: archive.json_bytes(asdict(self)),
        }
        for path in contents if directory.begun else reversed(contents):
            files.write_if_changed(path, contents[path])
