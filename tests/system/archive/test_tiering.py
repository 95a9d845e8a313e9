"""A topic whose old events are in S3."""

from support import Case, ids_of, wait_for

TOPIC = "/v1/topics/t"
TIERED = {"partitions": 1, "local_retention_ms": 1}


def wait_until_archived(node, end):
    wait_for(f"{end} events to leave the disk", lambda: node.partition("t").get("local_start_offset", 0) >= end)


class Tiering(Case):
    def test_events_move_to_s3_and_outlast_a_killed_store_and_a_killed_node(self):
        node = self.start_node("archive")
        node.call("PUT", TOPIC, TIERED)
        node.publish("t", range(300))
        wait_until_archived(node, 300)
        self.assertGreater(sum(self.minio.objects("archive/").values()), 300 * 2000)

        self.minio.kill()
        node.publish("t", range(300, 600))
        wait_for("health to name the archive", lambda: "archive" in node.health())
        self.assertEqual(node.partition("t")["local_start_offset"], 300)
        node.kill()
        node.start()
        status, problem = node.send("GET", f"{TOPIC}/partitions/0/events?offset=0")
        self.assertEqual(status, 503, problem)

        self.minio.start()
        wait_until_archived(node, 600)
        self.assertEqual(ids_of(node.events("t")), list(range(600)))
        wait_for("health to recover", lambda: "archive" not in node.health())

        with self.minio.stopped():
            node.publish("t", range(600, 700))
        wait_until_archived(node, 700)
        node.call("PUT", f"{TOPIC}/subscriptions/s", {"start": "earliest"})
        pulled = node.call("POST", f"{TOPIC}/subscriptions/s/pull", {"max": 5, "wait_ms": 20000})
        self.assertEqual(ids_of(pulled["deliveries"])[0], 0)

    def test_two_clusters_share_a_prefix_and_a_deleted_topic_leaves_nothing(self):
        first, second = self.start_node("shared"), self.start_node("shared")
        first.call("PUT", TOPIC, TIERED)
        first.publish("t", range(100))
        wait_until_archived(first, 100)
        of_first = self.minio.objects("shared/").keys()
        second.call("PUT", TOPIC, TIERED)
        second.publish("t", range(1000, 1100))
        wait_until_archived(second, 100)

        first.call("DELETE", TOPIC)
        wait_for("the first topic's objects to go", lambda: not of_first & self.minio.objects("shared/").keys())
        self.assertEqual(ids_of(second.events("t")), list(range(1000, 1100)))
        second.call("POST", f"{TOPIC}/purge", {})
        wait_for("the purged events to go", lambda: sum(self.minio.objects("shared/").values()) < 2000)
