"""Each way to install, into a private PostgreSQL that starts without the extension, and each way to remove it."""

import json
import os
import re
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


def notices_by_crate(text):
    return dict(re.findall(r"^={80}\nCrate ([^\n]+)\n(.*?)(?=^={80}\n(?:Crate |The Rust standard))", text, re.M | re.S))


def test_the_tarball_has_the_notices_of_what_is_linked_in(unpacked):
    text = (unpacked / "THIRD-PARTY-NOTICES").read_text()
    notices = notices_by_crate(text)
    # The library names the source of each place where it can panic, which is a witness apart from cargo.
    library = (unpacked / "pg_sketch.so").read_bytes().decode("latin-1")
    named = set(re.findall(r"/registry/src/[^/]+/([\w-]+?)-(\d+\.\d+\.\d+[^/]*)/", library))
    assert "pgrx" in dict(named)
    assert {f"{name} {version}" for name, version in named} <= set(notices)
    assert not {crate.split()[0] for crate in notices} & {"bindgen", "serde_derive", "fastrand", "sketch_core"}

    metadata = subprocess.check_output(
        ["cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={rust_target()}"], cwd=ROOT
    )
    crates = {f"{crate['name']} {crate['version']}": crate for crate in json.loads(metadata)["packages"]}
    for crate, notice in notices.items():
        assert f"Licence: {crates[crate]['license']}\n" in notice
        shipped = [
            file
            for top in Path(crates[crate]["manifest_path"]).parent.glob("LICEN*")
            for file in (top.iterdir() if top.is_dir() else [top])
        ]
        assert [file for file in shipped if file.read_text().strip() not in notice] == []
        assert ("ships no licence file" in notice) == (not shipped), crate
    assert "ZomboDB" in notices[f"pgrx {dict(named)['pgrx']}"]

    assert "Permission is hereby granted" in text.partition("\nThe Rust standard library, of rustc ")[2]
    assert "The Rust Standard Library" in (unpacked / "RUST-COPYRIGHT.html").read_text()
    assert str(Path.home() / ".cargo") not in text


def rust_target():
    return re.search(r"^host: (.*)", run("rustc", "-vV", cwd=ROOT), re.M)[1]


@needs_dpkg
def test_the_deb_has_the_notices_and_scripts_of_the_tarball(dist, unpacked, tmp_path):
    (deb,) = dist.glob("*.deb")
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    (documents,) = (tmp_path / "deb/usr/share/doc").iterdir()
    for file, kept_in in [
        ("LICENSE", "copyright"),
        ("THIRD-PARTY-NOTICES", "copyright"),
        ("RUST-COPYRIGHT.html", "RUST-COPYRIGHT.html"),
    ]:
        is_kept = (unpacked / file).read_bytes() in (documents / kept_in).read_bytes()
        assert is_kept, file
    built = ROOT / f"target/pg{(unpacked / 'postgresql_major').read_text().strip()}"
    scripts = [sorted(file.name for file in folder.rglob("*.sql")) for folder in (unpacked, tmp_path / "deb")]
    assert scripts == [sorted(file.name for file in built.glob("pg_sketch--*.sql"))] * 2


def write_crate(folder, manifest, files=()):
    (folder / "src").mkdir(parents=True)
    package = f'[package]\nname = "{folder.name}"\nversion = "1.0.0"\nedition = "2024"\n'
    (folder / "Cargo.toml").write_text(package + manifest)
    for name, text in {"src/lib.rs": "", **dict(files)}.items():
        (folder / name).write_text(text)


def package_with(inner, built, succeeds=True, files=(), **variables):
    """Packs a project in which the crate `inner`, of that manifest, is linked through another. Nothing is compiled."""
    crates, major = built.parent / "crates", (built / "postgresql_major").read_text().strip()
    write_crate(crates / "inner", inner, files)
    write_crate(crates / "outer", 'license = "MIT"\n[dependencies]\ninner.path = "../inner"', {"LICENSE": "Outer's."})
    # None of these has a licence, so packing fails if it takes one for linked.
    write_crate(crates / "a_macro", '[lib]\nproc-macro = true\n[dependencies]\nfor_macro.path = "../for_macro"')
    for name in ["for_macro", "for_build", "for_tests", "for_windows"]:
        write_crate(crates / name, "")
    project = crates / "pg_sketch"
    manifest = f"""
        [features]
        pg{major} = []
        [dependencies]
        outer.path = "../outer"
        a_macro.path = "../a_macro"
        [build-dependencies]
        for_build.path = "../for_build"
        [dev-dependencies]
        for_tests.path = "../for_tests"
        [target.'cfg(windows)'.dependencies]
        for_windows.path = "../for_windows"
    """
    write_crate(project, manifest, {"LICENSE": "Ours."})
    shutil.copytree(ROOT / "scripts", project / "scripts")
    run("cargo", "generate-lockfile", "--offline", cwd=project)
    return run(project / "scripts/package.sh", built, "1.0.0", built.parent / "dist", succeeds=succeeds, **variables)


def test_notices_cover_linked_crates_alone_and_say_where_a_licence_file_is_missing(unpacked, tmp_path):
    source = {"src/lib.rs": "// Copyright 2020 Inner Holder\n"}
    package_with('license = "MIT"\nauthors = ["One", "Two <two@example.com>"]', unpacked, files=source)
    (tarball,) = (tmp_path / "dist").glob("*.tar.gz")
    notices = notices_by_crate(run("tar", "-xzOf", tarball, "--wildcards", "*/THIRD-PARTY-NOTICES"))
    assert list(notices) == ["inner 1.0.0", "outer 1.0.0"]
    assert notices["outer 1.0.0"] == "Licence: MIT\n\n--- LICENSE ---\n\nOuter's.\n\n"
    for words in ["  One\n  Two <", "Copyright 2020 Inner Holder", "ships no licence file", "Permission is hereby"]:
        assert words in notices["inner 1.0.0"]


@pytest.mark.parametrize(
    ("manifest", "files", "says"),
    [
        ("", {}, "declares no licence"),
        ('license-file = "LICENSE"', {"LICENSE": "Ask first."}, "declares no licence"),
        ('license = "MIT AND LicenseRef-Own"', {"LICENSE": "Ask first."}, "licence LicenseRef-Own is unknown"),
        ('license = "BSL-1.0"', {}, "no standard text of BSL-1.0"),
    ],
)
def test_a_crate_whose_terms_are_unknown_stops_the_packing(unpacked, tmp_path, manifest, files, says):
    said = package_with(manifest, unpacked, succeeds=False, files=files)
    assert "crate inner 1.0.0" in said and says in said
    assert not (tmp_path / "dist").exists()


def test_a_rust_without_its_notices_stops_the_packing(unpacked, tmp_path):
    said = package_with('license = "MIT"', unpacked, succeeds=False, RUST_NOTICES=tmp_path)
    assert "has no COPYRIGHT-library.html" in said
    assert not (tmp_path / "dist").exists()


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
