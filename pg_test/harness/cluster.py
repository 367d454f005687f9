"""Starting, stopping, crashing and copying servers. By default they listen only in a private directory."""

from __future__ import annotations

import contextlib
import itertools
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .database import Database

ROOT = Path(__file__).resolve().parents[2]
RELEASES = ROOT / "target/releases"
DEFAULT_SETTINGS = {"listen_addresses": "", "fsync": "off", "jit": "off", "timezone": "UTC", "datestyle": "iso"}


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)


class Installation:
    """A private copy of PostgreSQL with the built extension, unless bare, and a home for its clusters."""

    # Shared, since pg_upgrade carries databases from one installation to another.
    numbers = itertools.count()

    def __init__(self, pg_config: str | None = None, bare: bool = False) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="pg_sketch."))
        self.pg_config = pg_config or os.environ.get("PG_CONFIG") or "pg_config"
        command = [str(ROOT / "scripts/private_postgres.sh"), str(self.root), *(["--bare"] if bare else [])]
        environment = {**os.environ, "PG_CONFIG": self.pg_config}
        self.bin = Path(subprocess.check_output(command, env=environment, text=True).strip())
        self.clusters: list[Cluster] = []
        # PostgreSQL refuses to run as root.
        self.owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def install(self, release: str | None = None) -> None:
        """Puts in this tree's build, or that of an earlier release, as `make install` does under running servers."""
        major = re.findall(r"\d+", self.run("pg_config", "--version"))[0]
        tree = RELEASES / release if release else ROOT
        environment = {**os.environ, "PG_CONFIG": self.pg_config, "DESTDIR": str(self.root)}
        command = [tree / "scripts/install.sh", "install", tree / f"target/pg{major}"]
        subprocess.run([str(word) for word in command], env=environment, check=True)

    def directory(self) -> Path:
        """A new directory that only the server's user can enter."""
        path = self.root / f"d{next(self.numbers)}"
        path.mkdir(mode=0o700)
        if self.owner:
            os.chown(path, self.owner.pw_uid, self.owner.pw_gid)
        return path

    def run(self, program: str, *arguments: str | Path, stdin: str | None = None, cwd: Path | None = None) -> str:
        """Runs one of PostgreSQL's programs as the server's user, and returns what it printed."""
        identity: dict[str, Any] = {}
        if self.owner:
            identity = {"user": self.owner.pw_uid, "group": self.owner.pw_gid, "extra_groups": []}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        # No error may depend on this, which a server can inherit.
        environment["RUST_BACKTRACE"] = "1"
        done: subprocess.CompletedProcess[str] = subprocess.run(
            [self.bin / program, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=cwd or self.root,
            env=environment,
            **identity,
        )
        assert done.returncode == 0, f"{program} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def initdb(self, *options: str) -> Cluster:
        cluster = Cluster(self)
        self.run("initdb", "-D", cluster.data, "-Upostgres", "-Atrust", "-EUTF8", "--locale=C.UTF-8", "-N", *options)
        cluster.configure(**DEFAULT_SETTINGS)
        return cluster

    def cluster(self, **settings: object) -> Cluster:
        """A new, running server."""
        cluster = self.initdb()
        cluster.configure(**settings)
        cluster.start()
        return cluster

    def remove(self) -> None:
        for cluster in list(self.clusters):
            cluster.remove()
        shutil.rmtree(self.root)


class Cluster:
    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        self.socket = installation.directory()
        self.data = self.socket / "data"
        self.log = self.socket / "server.log"
        self.port = 5432
        self.address = ""
        self.running = False
        self.connections: list[Database] = []
        installation.clusters.append(self)

    def conninfo(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"host={self.socket} hostaddr='' port={self.port} dbname={database} user={user} client_encoding=UTF8"

    def configure(self, **settings: object) -> None:
        """Takes effect at the next start."""
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self) -> None:
        self.configure(unix_socket_directories=self.socket, listen_addresses=self.address, port=self.port)
        self.running = True
        self.pg_ctl("start", "-l", self.log)

    def listen_on_loopback(self, role: str) -> None:
        """Restarts on a free TCP port, which is open to one role, by password."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address, self.port = free.getsockname()
        rules = ["local all all trust", "local replication all trust", f"host all {role} 127.0.0.1/32 scram-sha-256"]
        (self.data / "pg_hba.conf").write_text("\n".join(rules) + "\n")
        self.start()

    def stop(self, mode: str = "fast") -> None:
        self.pg_ctl("stop", "-m", mode)
        self.running = False

    def kill(self) -> None:
        """kill -9 of every process of the server. `start` then runs crash recovery."""
        postmaster = int((self.data / "postmaster.pid").read_text().split()[0])
        os.kill(postmaster, signal.SIGSTOP)
        children = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
        processes = [*map(int, children), postmaster]
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, processes)))
        # A killed postmaster that no one has reaped yet would look alive to the next one.
        (self.data / "postmaster.pid").unlink()
        (self.socket / f".s.PGSQL.{self.port}.lock").unlink()
        self.running = False

    def pg_ctl(self, *arguments: str | Path) -> None:
        self.installation.run("pg_ctl", *arguments, "-w", "-t", "300", "-D", self.data)

    def connect(self, database: str = "postgres", user: str = "postgres") -> Database:
        self.connections.append(Database(self, database, user))
        return self.connections[-1]

    def database(self, options: str = "", extension: bool = True) -> Database:
        """A new database, with the extension unless told otherwise. `options` go to CREATE DATABASE."""
        name = f"db{next(self.installation.numbers)}"
        with contextlib.closing(Database(self, "postgres")) as admin:
            admin.run(f"CREATE DATABASE {name} {options}")
        database = self.connect(name)
        if extension:
            database.run("CREATE EXTENSION pg_sketch")
        return database

    def standby(self) -> Cluster:
        """A running streaming standby of this server."""
        standby = Cluster(self.installation)
        self.installation.run("pg_basebackup", "-d", self.conninfo(), "-D", standby.data, "-RN", "-cfast")
        standby.start()
        return standby

    def catch_up(self, primary: Database) -> None:
        """Waits until this standby has replayed all that the primary has committed."""
        primary.run("SELECT pg_logical_emit_message(true, 'flush', '')")
        position = primary.value("SELECT pg_current_wal_lsn()")
        with contextlib.closing(Database(self, "postgres")) as standby:
            wait_until(lambda: standby.value("SELECT pg_last_wal_replay_lsn() >= %s", [position]))

    def psql(self, database: str, script: str) -> str:
        conninfo = self.conninfo(database)
        return self.installation.run("psql", "-Xq", "-vON_ERROR_STOP=1", "-d", conninfo, "-f-", stdin=script)

    def dump_and_restore(self, source: Database) -> Database:
        """A new database on this server, restored from a pg_dump of `source`."""
        dump = self.installation.run("pg_dump", "-d", source.cluster.conninfo(source.name))
        restored = self.database(extension=False)
        self.psql(restored.name, dump)
        return restored

    def remove(self) -> None:
        for connection in self.connections:
            connection.close()
        if self.running and (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.socket)
        self.installation.clusters.remove(self)


def has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
