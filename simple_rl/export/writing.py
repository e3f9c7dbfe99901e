"""`export`."""

from pathlib import Path

from simple_rl.export import c_form
from simple_rl.export.description import describe
from simple_rl.policies.saved import load_policy
from simple_rl.process.errors import UsageError
from simple_rl.storage import files
from simple_rl.training import devices


@devices.set_up_jax()
def export(run_or_policy: Path, output: Path) -> list[Path]:
    """Gives the files that it wrote."""
    format = files.check_output(output, (".onnx", ".c"))
    with devices.single_precision():
        description = describe(load_policy(run_or_policy))
    if format == "onnx":
        from simple_rl.export import onnx_form

        contents = {output: onnx_form.content(description)}
    else:
        source, header = c_form.content(description)
        contents = {output: source.encode(), output.with_suffix(".h"): header.encode()}
        for path in (path for path in contents if path.is_file() and path != output):
            if not path.read_bytes().startswith(c_form.HEADER[:33].encode()):
                raise UsageError(
                    f"{path} is no header of ours, and was left alone; choose another name"
                )
    for path, content in contents.items():
        files.write_atomically(path, content)
    return list(contents)
