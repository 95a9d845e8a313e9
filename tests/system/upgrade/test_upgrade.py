"""What the release has just written, opened by the binary under test."""

import json
import os
import shutil
import signal
import tempfile
import unittest
from pathlib import Path

import fixture
import history
from cluster import DEADLINE, RELEASE, Cluster, wait_for

NEW = os.environ["WEIRLINE_BINARY"]


class Upgrade(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cls.written = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        fixture.write(cls.written)

    def cluster(self, size, copy_of=None):
        home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        if copy_of:
            shutil.copytree(self.written / copy_of, home, dirs_exist_ok=True)
        return Cluster(home, size)

    def assert_whole(self, cluster, name):
        self.assertEqual(history.findings(cluster), json.loads((self.written / name / "findings.json").read_text()))

    def test_a_stopped_node_opens_whole_and_the_release_then_refuses_its_data(self):
        with self.cluster(1, "stopped") as cluster:
            cluster.start(NEW)
            self.assertEqual(cluster.call("GET", "/v1/cluster")["format_version"], 2)
            cluster.end(signal.SIGTERM)
            self.assertNotEqual(cluster.spawn(RELEASE, 1).wait(DEADLINE), 0)
            self.assertIn("metadata format 2 is newer than this build's 1", cluster.log(1))
            cluster.start(NEW)
            self.assert_whole(cluster, "stopped")

    def test_a_killed_cluster_opens_whole_after_one_node_was_refused_and_went_back(self):
        with self.cluster(3, "killed") as cluster:
            cluster.start(RELEASE, [1, 3])
            cluster.spawn(NEW, 2)
            wait_for("its cause", lambda: "0.1.0, which used UDP and must be upgraded" in cluster.log(2))
            cluster.end(signal.SIGTERM, [2])
            cluster.start(RELEASE, [2])
            cluster.end(signal.SIGKILL)
            cluster.start(NEW)
            self.assert_whole(cluster, "killed")

    def test_a_node_of_the_release_that_is_pointed_at_a_new_cluster_is_refused_by_name(self):
        with self.cluster(3) as cluster:
            cluster.spawn(RELEASE, 3)
            cluster.spawn(NEW, 1)
            cluster.spawn(NEW, 2)
            wait_for("the refusal", lambda: "version 1 is not spoken by the receiving node" in cluster.log(3))
            wait_for("the warning", lambda: "refused a node of 0.1.0" in cluster.log(1))

    def test_a_backup_of_the_release_restores_whole(self):
        with self.cluster(1) as cluster:
            cluster.start(NEW)
            cluster.run(NEW, "restore", self.written / "killed/backup.tar")
            cluster.run(NEW, "restore", "--resume")
            self.assert_whole(cluster, "killed")
