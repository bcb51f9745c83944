"""The manual's examples, and the package as a user installs it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert found
    return found


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


# What a reader's project has around the Django example, and what the reader then sees.
DJANGO_PROJECT = """
import os, re, subprocess, sys
subprocess.run([sys.executable, "-m", "django", "startproject", "shop", "."], check=True)
open("shop/settings.py", "a").write(settings + "PASSWORD_HASHERS = ['django.contrib.auth.hashers.MD5PasswordHasher']")
open("shop/urls.py", "w").write(urls)
os.makedirs("templates/registration")
open("templates/registration/login.html", "w").close()
os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
import django, django.test
django.setup()
django.conf.settings.TEMPLATES[0]["DIRS"] = ["templates"]
django.core.management.call_command("migrate", verbosity=0)
django.contrib.auth.get_user_model().objects.create_user("al", password="right")

client = django.test.Client(SERVER_NAME="localhost")
log_in = lambda name, password: client.post("/login/", {"username": name, "password": password}).status_code
assert [log_in("bo", "wrong") for _ in range(6)] + [log_in("al", "right")] == [200] * 5 + [429, 302]
assert [client.get("/send/").status_code for _ in range(4)] == [200, 200, 200, 429]
assert [client.get("/login/").status_code for _ in range(7)] == [200] * 6 + [429]
"""
PYTEST_PROJECT = """
open("test_it.py", "w").write(conftest + '''
def test_it(clock):
    clock.advance(3600)
    assert clock.now == 3600
''')
import pytest
raise SystemExit(pytest.main(["-q"]))
"""


def examples():
    """Each Python program of the manual, with its page's policy."""
    settings, urls, *programs, conftest = blocks("docs/python.md", "python")
    programs.append(f"settings, urls = {settings!r}, {urls!r}{DJANGO_PROJECT}")
    programs.append(f"conftest = {conftest!r}{PYTEST_PROJECT}")
    yield from ((blocks("docs/python.md", "toml")[0], program) for program in programs)
    for page in (ROOT / "docs/recipes").iterdir():
        if re.search("```(rust|python)", text := page.read_text()):
            policy = re.search(r'(?:r#"|```toml)\n(.*?)(?:"#|```)', text, re.S)[1]
            yield from ((policy, program) for program in blocks(page, "python"))


def test_no_framework_is_imported_until_it_is_used():
    program = "import sys, weirgate; weirgate.flask; print(*sorted({'django', 'fastapi', 'flask'} & set(sys.modules)))"
    assert run(sys.executable, "-c", program) == "flask\n"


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
def test_it_installs_outside_the_checkout_and_runs_every_example(source, tmp_path):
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
    assert "Requires-Dist" not in next(package.parent.glob("weirgate-*.dist-info/METADATA")).read_text()

    # The frameworks come from these tests' own environment, which is later on the path.
    (package.parent / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
    for number, (policy, program) in enumerate(examples()):
        (directory := tmp_path / str(number)).mkdir()
        (directory / "policy.toml").write_text(policy)
        (directory / "example.py").write_text(
            f"{program}\nimport weirgate\nassert {str(package)!r} in weirgate.__path__"
        )
        run(python, "example.py", cwd=directory, env={**os.environ, "TMPDIR": str(directory)})
