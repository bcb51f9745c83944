"""The manual's examples, and the package as a user installs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert found
    return found


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


@pytest.mark.parametrize("example", blocks("docs/python.md", "python"), ids=lambda _: "")
def test_an_example_runs(example, tmp_path, monkeypatch):
    (tmp_path / "policy.toml").write_text(blocks("docs/python.md", "toml")[0])
    monkeypatch.chdir(tmp_path)
    exec(example, {"__name__": "example"})


def built_wheel(_):
    [wheel] = Path(os.environ["WEIRGATE_WHEELS"]).glob("weirgate-*-abi3-*.whl")
    return wheel


def git_url(directory):
    """A new repository with the files of this tree, whether or not they are committed here."""
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", "init", "-q", directory / "repository")
    git = ["git", *settings, f"--git-dir={directory}/repository/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "-q", "-m", "The tree under test", cwd=ROOT)
    return f"git+file://{directory}/repository#subdirectory=bindings/python"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_it_installs_outside_the_checkout_and_runs_the_readme(source, tmp_path):
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # A debug build in the usual directory reuses the compiled dependencies.
    built = Path(os.environ["WEIRGATE_BINARY"]).parents[1]
    environment = {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": str(built), **os.environ}
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "-q",
        source(tmp_path),
        cwd=tmp_path,
        env=environment,
    )

    [example] = blocks("README.md", "python")
    assert [run(python, "-c", example, cwd=tmp_path) for _ in range(2)] == ["19 left\n", "18 left\n"]
    [package] = tmp_path.glob("venv/lib/*/site-packages/weirgate")
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
