"""`export`."""

import re
from pathlib import Path

from simple_rl.export import c_form
from simple_rl.export.description import describe
from simple_rl.policies.saved import Period, load_policy
from simple_rl.process.errors import UsageError
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.training import devices

REJECTED = {
    "worse": "it did worse than what it was compared with",
    "unsupported": "its data cannot support a controller",
}


@devices.set_up_jax()
def export(
    run_or_policy: Path, output: Path, name: str = "policy", force: bool = False
) -> list[Path]:
    """Gives the files that it wrote. `name` is the prefix of the C names."""
    format = files.check_output(output, (".onnx", ".c"))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(
            f"the name {name!r} must be a C identifier: a letter, then letters, digits or _"
        )
    policy = load_policy(run_or_policy)
    if (run := RunDirectory(run_or_policy)).begun:
        policy.period = policy.period or Period.of_log(Manifest.read(run).log)
    if policy.verdict in REJECTED and not force:
        raise UsageError(
            f"the verdict on {run_or_policy} is {policy.verdict!r}: {REJECTED[policy.verdict]}. "
            "Nothing was written; to export it all the same, give --force"
        )
    with devices.single_precision():
        description = describe(policy)
    if format == "onnx":
        from simple_rl.export import onnx_form

        contents = {output: onnx_form.content(description, name)}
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
