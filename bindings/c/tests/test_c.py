"""Builds programs against the header and the libraries that `scripts/test-bindings` has built, and runs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILT = Path(os.environ["WEIRGATE_BINARY"]).parent
COMPILERS = {".c": ["gcc", "-std=c11"], ".cpp": ["g++", "-std=c++11", "-pthread"]}
LIBRARIES = {
    "shared": [f"-L{BUILT}", "-lweirgate", f"-Wl,-rpath,{BUILT}"],
    "static": [BUILT / "libweirgate.a", "-lpthread", "-ldl", "-lm"],
}
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect"]
SPEND_IN_PYTHON = """
import sys, weirgate
limiter = weirgate.Limiter(sys.argv[1], path=sys.argv[2])
for checks in sys.stdin:
    print(sum(bool(limiter.check("café")) for _ in range(int(checks))), flush=True)
"""


def build(source, directory, library="shared"):
    program = directory / source.stem
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{HERE.parent}/include"]
    subprocess.run([*COMPILERS[source.suffix], *flags, source, "-o", program, *LIBRARIES[library]], check=True)
    return program


def output(command, directory):
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["verbs.c", "threads.cpp"])
def test_with_the_static_library(source, tmp_path):
    assert output([build(HERE / source, tmp_path, "static")], tmp_path) == "passed\n"


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
@pytest.mark.parametrize("source", ["verbs.c", "threads.cpp"])
def test_with_the_shared_library_under_valgrind(source, tmp_path):
    assert output([*VALGRIND, build(HERE / source, tmp_path)], tmp_path) == "passed\n"


def test_the_library_exports_the_header_and_nothing_else(tmp_path):
    declared = re.findall(r"^\w[^/(]*\b(weirgate_\w+)\(", (HERE.parent / "include/weirgate.h").read_text(), re.M)
    exported = output(["nm", "--dynamic", "--defined-only", "--format=posix", BUILT / "libweirgate.so"], tmp_path)
    assert sorted(line.split()[0] for line in exported.splitlines()) == sorted(declared)


def test_c_python_and_rust_share_one_limit(tmp_path):
    commands = [
        [build(HERE / "spend.c", tmp_path)],
        [sys.executable, "-c", SPEND_IN_PYTHON],
        [BUILT / "examples/spend"],
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, "100000/10years", tmp_path / "limits"], **pipes) for command in commands]

    def spend(checks):
        for process in processes:
            print(checks, file=process.stdin, flush=True)
        return [int(process.stdout.readline()) for process in processes]

    try:
        assert spend(1000) == [1000] * 3
        assert sum(spend(60_000)) == 97_000
        assert spend(1) == [0] * 3
    finally:
        for process in processes:
            process.communicate()


def test_the_manuals_example(tmp_path):
    [example] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.S)
    (tmp_path / "example.c").write_text(example)
    program = build(tmp_path / "example.c", tmp_path)
    assert [output([program], tmp_path) for _ in range(2)] == ["19 left\n", "18 left\n"]
