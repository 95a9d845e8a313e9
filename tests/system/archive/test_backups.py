"""Backups in S3."""

from support import BUCKET, DEADLINE, Case, ids_of, wait_for

PLACE = f"s3://{BUCKET}/backups"


class Backups(Case):
    def test_backups_of_a_tiered_topic_add_what_is_new_and_restore_without_its_archive(self):
        old = self.start_node("archive")
        old.call("PUT", "/v1/topics/t", {"partitions": 1, "local_retention_ms": 1})
        old.publish("t", range(300))
        wait_for("the events to leave the disk", lambda: old.partition("t").get("local_start_offset") == 300)
        first = old.run("backup", PLACE)
        old.publish("t", range(300, 310))
        second = old.run("backup", PLACE, "--keep", "1")
        self.assertEqual((second["backup"], second["events"], second["pruned"]["backups"]), (2, 310, 1))
        self.assertLess(second["added_bytes"], first["added_bytes"] / 10)

        events = old.events("t")
        old.run("restore", PLACE, "--topic", "t", "--as", "copy")
        self.assertEqual(old.events("copy"), events)
        old.kill()
        for name in self.minio.objects("archive/"):
            self.minio.request("DELETE", f"/{name}")
        new = self.start_node("archive")
        new.run("restore", PLACE)
        wait_for("the events to be archived again", lambda: new.partition("t").get("local_start_offset") == 310)
        self.assertEqual(new.events("t"), events)

    def test_backup_that_loses_its_store_fails_and_harms_no_other(self):
        node = self.start_node()
        node.call("PUT", "/v1/topics/t", {"partitions": 1})
        node.publish("t", range(10))
        node.run("backup", PLACE)
        refused = node.spawn("backup", PLACE, AWS_SECRET_ACCESS_KEY="wrong")
        self.assertIn(PLACE, refused.communicate(timeout=DEADLINE)[1])
        self.assertEqual(refused.returncode, 1)

        node.publish("t", range(10, 200), size=30000)
        # The node is stopped, so the backup waits with its lock taken until the store is dead.
        with node.stopped():
            doomed = node.spawn("backup", PLACE)
            wait_for("the lock", lambda: self.minio.objects("backups/locks/"))
            self.minio.kill()
        self.assertIn("cannot", doomed.communicate(timeout=DEADLINE)[1])
        self.assertEqual(doomed.returncode, 1)

        self.minio.start()
        self.assertEqual(node.run("restore", PLACE, "--check")["events"], 10)
        last = node.run("backup", PLACE, "--keep", "1")
        objects = self.minio.objects("backups/")
        manifests = [size for name, size in objects.items() if name.startswith("backups/backups/")]
        self.assertEqual((len(manifests), sum(objects.values())), (1, last["bytes"] + manifests[0]), objects)
        node.call("DELETE", "/v1/topics/t")
        node.run("restore", PLACE, "--topic", "t")
        self.assertEqual(ids_of(node.events("t")), list(range(200)))
