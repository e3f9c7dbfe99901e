"""Writes a policy's exported form."""

import re
from pathlib import Path

from simple_rl.core.errors import UsageError
from simple_rl.export import c_form
from simple_rl.export.description import describe
from simple_rl.policies.saved import LoadedPolicy
from simple_rl.storage import files
from simple_rl.trainer import devices


@devices.set_up_jax()
def write(policy: LoadedPolicy, output: Path, name: str, batch: int | None) -> list[Path]:
    """Gives the files that it wrote. `name` is the prefix of the C names."""
    format = files.check_output(output, (".onnx", ".c"))
    if batch is not None and (format != "onnx" or batch < 1):
        raise UsageError(f"--batch {batch}: only an .onnx file has a batch, of 1 or more")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(
            f"the name {name!r} must be a C identifier: a letter, then letters, digits or _"
        )
    with devices.single_precision():
        description = describe(policy)
    if format == "onnx":
        from simple_rl.export import onnx_form

        contents = {output: onnx_form.content(description, name, batch)}
    else:
        source, header = c_form.content(description, name)
        contents = {output: source.encode(), output.with_suffix(".h"): header.encode()}
        for path in (path for path in contents if path.is_file() and path != output):
            if not path.read_bytes().startswith(c_form.MARK.encode()):
                raise UsageError(
                    f"{path} is no header of ours, and was left alone; choose another name"
                )
    for path, content in contents.items():
        files.write_atomically(path, content)
    return list(contents)
