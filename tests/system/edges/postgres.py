"""Debian's PostgreSQL and PgBouncer, each in a folder and on an address of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg
from support import HOST, Child, ports, wait_for

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name))
# It refuses to run as root.
AS_OWNER = {"user": "postgres", "cwd": "/"} if os.geteuid() == 0 else {}
PASSWORD = "hush-hush"


class Postgres(Child):
    def __init__(self, test):
        folder, port = test.folder(), next(ports)
        self.folder, self.port = folder, port
        self.certificate = folder / "server.crt"
        self.url = f"postgres://postgres:{PASSWORD}@{HOST}:{port}/postgres"
        (folder / "password").write_text(PASSWORD)
        if AS_OWNER:
            shutil.chown(folder, "postgres")
        for command in [
            [PROGRAMS / "initdb", "-U", "postgres", "-A", "scram-sha-256", "--pwfile", folder / "password"]
            + ["--no-sync", "--no-locale", "-E", "UTF8", folder / "data"],
            ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
            + ["-subj", "/CN=database", "-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
            + ["-keyout", folder / "server.key", "-out", self.certificate],
        ]:
            subprocess.run(command, check=True, capture_output=True, **AS_OWNER)
        self.configure()
        settings = [f"listen_addresses={HOST}", f"port={port}", f"unix_socket_directories={folder}"]
        settings += ["timezone=Asia/Tokyo"]
        # Killed processes lose nothing that they have written, and leave no shared memory behind this way.
        settings += ["fsync=off", "dynamic_shared_memory_type=mmap"]
        command = [PROGRAMS / "postgres", "-D", folder / "data", *(f"--{setting}" for setting in settings)]
        super().__init__(test, command, **AS_OWNER)
        test.addCleanup(self.stop)

    def configure(self, rules="hostssl all all 127.0.0.0/8 scram-sha-256", **settings):
        """It takes effect at the next start."""
        usual = {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": self.folder / "server.key"}
        lines = [f"{name} = '{value}'\n" for name, value in (usual | settings).items()]
        (self.folder / "data/postgresql.auto.conf").write_text("".join(lines))
        (self.folder / "data/pg_hba.conf").write_text(f"{rules}\n")

    def start(self):
        def is_up():
            # It refuses to start while a process of its last life is still dying.
            if not self.process or self.process.poll() is not None:
                Child.start(self)
            with contextlib.suppress(psycopg.OperationalError):
                return self.query("SELECT 1")

        self.kill()
        wait_for("PostgreSQL", is_up)

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def kill(self):
        """With every backend, each of which has a session of its own."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(self.process.pid)], capture_output=True).stdout
            for child in listed.split():
                os.kill(int(child), signal.SIGKILL)
        super().kill()

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def query(self, sql):
        with self.connect() as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]


class PgBouncer(Child):
    """In transaction mode, with two sessions that its clients get in turn."""

    def __init__(self, test, database):
        folder, port = test.folder(), next(ports)
        self.url = f"postgres://postgres:{PASSWORD}@{HOST}:{port}/postgres"
        (folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={HOST} port={database.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {folder}/users\nserver_tls_sslmode = require\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        if AS_OWNER:
            shutil.chown(folder, "postgres")
        super().__init__(test, ["/usr/sbin/pgbouncer", folder / "pgbouncer.ini"], **AS_OWNER)
        self.await_log("process up")
