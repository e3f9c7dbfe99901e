import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

from tests.support import ROOT


def test_the_wheel_has_all_that_it_needs_to_train_elsewhere(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "-wn", source], check=True, capture_output=True)
    [wheel] = (source / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for folder, package in [
        ("simple_rl",) * 2,
        ("cli", "simple_rl_cli"),
        ("configs", "simple_rl_configs"),
    ]:
        for file in (source / folder).rglob("*.*"):
            assert (tmp_path / "site" / package / file.relative_to(source / folder)).is_file()

    # -S leaves out the editable install, so only the wheel can supply the package.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "simple_rl_cli", "train", "--config", "cartpole"]
    command += ["--set=SimPLe.model=None", "--set=SimPLe.n_epochs=1"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert (tmp_path / "runs" / "cartpole-0" / "policy.safetensors").is_file()
