"""The Java example, on a client that openapi-generator makes from a running service's schema."""

import importlib.resources
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, ROOT, TINY, parse, write_case
from tests.support.service import need_program

EXAMPLE = ROOT / "examples/java"
QUICK = "-XX:TieredStopAtLevel=1"
# The generator's own jar holds Jackson, so that nothing has to be downloaded.
LIBRARIES = [Path(f"/usr/share/java/{name}.jar") for name in ("httpclient5", "httpcore5", "httpcore5-h2")]
LIBRARIES.append(Path("/usr/share/java/jakarta-annotation-api.jar"))


def succeed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.fixture(scope="module")
def example(service, tmp_path_factory):
    java, javac, folder = need_program("java"), need_program("javac"), tmp_path_factory.mktemp("client")
    if lacking := [jar.name for jar in LIBRARIES if not jar.exists()]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{lacking[0]} is not installed")
    generator = importlib.resources.files("openapi_generator_cli") / "openapi-generator.jar"
    (folder / "openapi.json").write_bytes(service.get("/openapi.json").content)
    settings = "-i", folder / "openapi.json", "-c", EXAMPLE / "generator.yaml", "-o", folder
    succeed(java, QUICK, "-jar", generator, "generate", *settings)
    path = os.pathsep.join(map(str, [folder / "classes", generator, *LIBRARIES]))
    sources = "-sourcepath", folder / "src/main/java", EXAMPLE / "Check.java"
    # A new field of the form is a new argument of submitJob, which the example then has to pass.
    succeed(javac, f"-J{QUICK}", "-proc:none", "-d", folder / "classes", "-cp", path, *sources)

    def run(*arguments, **variables):
        command = [java, QUICK, "-cp", path, "Check", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)

    return run


def test_the_generated_client_uploads_waits_and_reads_a_typed_report(example, service, tmp_path):
    done = example(service.url, *write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT))
    assert done.returncode == 1, done.stderr
    assert "kernel at [total]: " in done.stdout
    assert "total is off by " in done.stdout


def test_the_generated_client_hears_why_it_is_refused(example, idle):
    refused = example(idle.url, TINY, NODEWISE_TOKEN="wrong")
    assert (refused.returncode, "token" in refused.stderr.lower()) == (3, True), refused.stderr
