"""Has the release write two clusters' data. As a program, it packs them for the simulator's tests:

    WEIRLINE_RELEASE_BINARY=... python3 tests/system/upgrade/fixture.py tests/sim/tests/it/migration/format-1.tar.gz

Each folder has the data directories, the snapshots that the release gave on the way, and `findings.json`: what the
release itself then served from a copy of those directories.
"""

import json
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import history
from cluster import RELEASE, Cluster


def keep_snapshot(cluster, name):
    (cluster.home / f"{name}.snapshot").write_bytes(cluster.send("GET", "/v1/backup"))


def record_findings(cluster):
    with tempfile.TemporaryDirectory() as home, Cluster(Path(home), len(cluster.nodes)) as copy:
        shutil.copytree(cluster.home, home, dirs_exist_ok=True)
        copy.start(RELEASE)
        (cluster.home / "findings.json").write_text(json.dumps(history.findings(copy), indent=1))


def write_killed(home):
    """Three nodes, of which the last was killed half way and lacks the rest. Also leaves two backups."""
    with Cluster(home, 3) as cluster:
        cluster.start(RELEASE)
        history.write_first_half(cluster)
        keep_snapshot(cluster, "first")
        cluster.run(RELEASE, "backup", home / "first.tar")
        cluster.end(signal.SIGKILL, [3])
        history.write_second_half(cluster)
        keep_snapshot(cluster, "second")
        cluster.run(RELEASE, "backup", home / "backup.tar")
    record_findings(cluster)


def write_stopped(home, backup):
    """One node, which restored the first half, wrote the second, and was stopped."""
    with Cluster(home, 1) as cluster:
        cluster.start(RELEASE)
        cluster.run(RELEASE, "restore", backup)
        keep_snapshot(cluster, "first")
        cluster.end(signal.SIGKILL)
        cluster.start(RELEASE)
        history.write_second_half(cluster)
        keep_snapshot(cluster, "second")
        cluster.end(signal.SIGTERM)
    record_findings(cluster)


def write(home):
    write_killed(home / "killed")
    write_stopped(home / "stopped", home / "killed/first.tar")
    (home / "killed/first.tar").unlink()


def is_needed(path):
    return path.is_file() and path.suffix not in (".toml", ".pem", ".output") and path.name != "lock"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        write(Path(folder))
        for path in sorted(filter(is_needed, Path(folder).rglob("*"))):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)
