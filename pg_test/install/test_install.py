"""Each way to install, into a private PostgreSQL that starts without the extension, and each way to remove it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import Installation, pages
from harness.cluster import ROOT

needs_dpkg = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="dpkg is not installed")


def run(*command, cwd="/", succeeds=True, **variables):
    # What the make that runs the tests was given must not reach the one under test.
    inherited = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "DESTDIR")}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def make(*arguments):
    """Uses the build at hand, which other tests are reading."""
    run("make", "--assume-old=build", *arguments, cwd=ROOT)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    make("package", f"DIST={dist}")
    return dist


@pytest.fixture
def unpacked(dist, tmp_path):
    (tarball,) = dist.glob("*.tar.gz")
    run("tar", "-xzf", tarball, cwd=tmp_path)
    return tmp_path / tarball.name.removesuffix(".tar.gz")


@pytest.fixture
def bare():
    """Must end with the files that it began with."""
    bare = Installation(bare=True)
    for directory in ["--pkglibdir", "--sharedir"]:
        assert Path(bare.run("pg_config", directory)).is_relative_to(bare.root)
    before = files(bare)
    yield bare
    for cluster in list(bare.clusters):
        cluster.remove()
    after = files(bare)
    bare.remove()
    assert after == before


def files(installation):
    return {Path(folder, name) for folder, _, names in os.walk(installation.root) for name in names}


def check_first_example(installation):
    db = installation.cluster().database(extension=False)
    for sql, expected in pages.statements(pages.blocks(pages.README)[0]):
        pages.check(db, sql, expected)
    library = db.value("SELECT substring(pg_read_file('/proc/self/maps') FROM '(/\\S*/pg_sketch.so)')")
    assert Path(library).is_relative_to(installation.root)


def test_make_install_and_uninstall(bare):
    make("install", f"PG_CONFIG={bare.bin}/pg_config")
    check_first_example(bare)
    make("uninstall", f"PG_CONFIG={bare.bin}/pg_config")


def test_the_tarball(bare, unpacked):
    assert (unpacked / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    run("./install.sh", cwd=unpacked, PG_CONFIG=bare.bin / "pg_config")
    check_first_example(bare)
    run(unpacked / "install.sh", "uninstall", PG_CONFIG=bare.bin / "pg_config")


def test_a_tarball_for_another_version_is_refused(bare, unpacked):
    (unpacked / "postgresql_major").write_text("14\n")
    said = run(unpacked / "install.sh", PG_CONFIG=bare.bin / "pg_config", succeeds=False)
    assert "This build is for PostgreSQL 14" in said


@needs_dpkg
def test_the_deb(bare, dist, tmp_path):
    (deb,) = dist.glob("*.deb")
    (tmp_path / "updates").mkdir()
    (tmp_path / "status").touch()
    # This dpkg has a database of its own, in which none of the dependencies is listed.
    dpkg = ["dpkg", f"--instdir={bare.root}", f"--admindir={tmp_path}", f"--log={tmp_path}/log"]
    dpkg += ["--force-depends,not-root,bad-path"]
    run(*dpkg, "--install", deb)
    check_first_example(bare)
    run(*dpkg, "--remove", deb.name.partition("_")[0])


@needs_dpkg
def test_this_system_meets_the_dependencies_of_the_deb(dist):
    (deb,) = dist.glob("*.deb")
    assert "Inst postgresql-" in run("apt-get", "install", "--simulate", "--reinstall", deb, LC_ALL="C")


@pytest.mark.parametrize(
    ("offered", "ci", "asked"),
    [("15.1-1", "", "postgresql-server-dev-15=15.1-1"), ("15.1-10", "", None), ("", "1", "postgresql-server-dev-15")],
)
def test_fetching_headers_leaves_the_installed_server_at_its_version(tmp_path, offered, ci, asked):
    stand_ins = {
        "pg_config": f'[ "$1" = --version ] && echo PostgreSQL 15.1 || echo {tmp_path}',
        "postgres": "",
        "dpkg-query": "printf 15.1-1",
        "apt-cache": f"echo 'headers | 15.2-1 | security'; echo 'headers | {offered} | main'",
        "apt-get": f'echo "$@" >> {tmp_path}/asked',
        "sudo": '"$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PG_CONFIG": "pg_config", "CI": ci}
    said = run(ROOT / "scripts/setup.sh", "build", succeeds=bool(asked), **variables)
    assert (tmp_path / "asked").read_text().split()[-1] == (asked or "update")
    assert ("would upgrade and restart" in said) == (asked is None)


@pytest.mark.clone
def test_a_fresh_clone(bare, tmp_path):
    run("git", "clone", ROOT.as_uri(), tmp_path / "clone")
    run("make", "install", f"PG_CONFIG={bare.bin}/pg_config", cwd=tmp_path / "clone")
    moved = (tmp_path / "clone").rename(tmp_path / "moved")
    shutil.rmtree(moved / "target")
    check_first_example(bare)
    run("make", "uninstall", f"PG_CONFIG={bare.bin}/pg_config", cwd=moved)
