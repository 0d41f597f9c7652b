"""The wheel and the container files."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.models import ROOT, TINY, TINY_INPUTS
from tests.support.service import Service


def test_the_wheel_works_from_a_folder_with_the_users_own_engine_and_service(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    # The dependencies are borrowed from this environment. Its link to the checkout is not followed.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    scripts = tmp_path / "venv/bin"
    subprocess.run([scripts / "pip", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")], check=True)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (home := tmp_path / "home").mkdir()
    for name in ("engine", "service", "workers"):
        (home / f"{name}.py").write_text("raise SystemExit('this is the user\\'s own file')")
    found = subprocess.check_output(
        [scripts / "python", "-P", "-c", "import nodewise.engine as e; print(e.__file__)"], text=True
    )
    assert Path(found.strip()).is_relative_to(site)
    assert subprocess.run([scripts / "nodewise", "check", TINY, TINY_INPUTS], cwd=home).returncode == 0
    with Service(home / "data", command=[scripts / "nodewise"], cwd=home) as service:
        assert "All 6 nodes" in service.get(service.submit().json()["page_url"]).text


@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]
)
def test_each_platform_gets_one_build_of_onnxruntime_with_the_gpu_extra_too(system, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in ([], project["optional-dependencies"]["gpu"]):
        builds = (Requirement(line) for line in [*project["dependencies"], *extra] if line.startswith("onnxruntime"))
        platform = {"sys_platform": system, "platform_machine": machine}
        assert len({build.name for build in builds if not build.marker or build.marker.evaluate(platform)}) == 1


def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        try:
            version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
        except FileNotFoundError:
            continue
        if version.returncode == 0 and not version.stdout.startswith("1."):
            return command
    return pytest.skip("Docker Compose 2 or newer is not installed")


def test_the_compose_file_is_valid_and_keeps_the_gpu_worker_under_a_profile():
    def services(*options):
        command = [*compose_command(), *options, "config", "--format", "json"]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"NODEWISE_TOKEN": "t"}))[
            "services"
        ]

    assert set(services()) == {"redis", "front", "worker"}
    assert services("--profile", "gpu")["gpu-worker"]["build"]["args"] == {"EXTRAS": "[gpu]"}
