"""`weirline relay`, between a real PostgreSQL and real nodes."""

import contextlib
import json
import random
import re
import signal
import threading
import time
from pathlib import Path

import psycopg
from postgres import PASSWORD, Postgres
from support import BINARY, DEADLINE_S, Child, Test, ports, wait_for

# The manual's own statements: the table that needs no flag, and the order for Debezium's.
OUTBOX, ADD_POSITION = re.findall(r"```sql\n(.*?)```", Path("docs/relay.md").read_text(), re.DOTALL)
KEYS = 6


class Relay(Test):
    @classmethod
    def setUpClass(cls):
        owner = Test()
        cls.addClassCleanup(owner.doCleanups)
        cls.database, cls.broker = Postgres(owner), owner.node("[limits]\nbatch_bytes = 400000\n")

    def setUp(self):
        self.database.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        self.topic = self.id().rsplit(".", 1)[1]
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"partitions": 3, "dedup_window_ms": 3_600_000})

    def command(self, *flags, url=None):
        return [
            BINARY,
            "relay",
            self.topic,
            "--server",
            self.broker.url,
            "--database",
            url or self.database.url,
            *flags,
        ]

    def once(self, *flags, status=0, url=None):
        return self.finish(self.command("--once", *flags, url=url), status)

    def stored(self):
        return self.broker.stored(self.topic)

    def write(self, stop):
        """Each transaction counts its key up and says so in the outbox. A fifth of them roll back."""
        while not stop.is_set():
            with contextlib.suppress(psycopg.OperationalError), self.database.connect() as connection:
                while not stop.is_set():
                    with connection.transaction(force_rollback=random.random() < 0.2):
                        connection.execute(
                            "WITH counted AS (UPDATE counters SET count = count + 1 WHERE key = %s RETURNING *) "
                            "INSERT INTO outbox (type, partition_key, data) "
                            "SELECT 'counted', key, to_jsonb(count) FROM counted",
                            [random.randrange(KEYS)],
                        )
                        # Other transactions overtake this one meanwhile.
                        time.sleep(random.choice([0.005, 0.005, 0.005, 0.1]))
            time.sleep(0.1)

    def test_each_committed_row_arrives_once_and_in_order_through_kills_of_relays_broker_and_database(self):
        self.database.query(f"{OUTBOX} CREATE TABLE counters AS SELECT generate_series(0, {KEYS - 1}) key, 0 count")
        relays = [Child(self, self.command("--poll", "10ms", "--batch", "7")) for _ in range(2)]
        stop = threading.Event()
        writers = [threading.Thread(target=self.write, args=[stop]) for _ in range(4)]
        for writer in writers:
            writer.start()
            self.addCleanup(writer.join)
        self.addCleanup(stop.set)

        def await_progress(starts):
            for relay, count in zip(relays, starts, strict=True):
                relay.await_log(" to topic", count)
            before = len(self.stored())
            wait_for("more events", lambda: len(self.stored()) >= before + 20)

        starts = [1, 1]
        for victim in [0, self.broker, 1, self.database] * 3:
            await_progress(starts)
            if victim in (0, 1):
                relays[victim].start()
                starts[victim] += 1
            else:
                victim.start()
                self.broker.wait_ready()
        await_progress(starts)
        stop.set()
        for writer in writers:
            writer.join()
        wait_for("an empty outbox", lambda: self.database.count("outbox") == 0)

        events = self.stored()
        print(f"{len(events)} rows", end=" ", flush=True)
        for key, count in self.database.query("SELECT key, count FROM counters"):
            self.assertEqual([it["data"] for it in events if it["partitionkey"] == str(key)], list(range(1, count + 1)))
        for relay in relays:
            relay.process.send_signal(signal.SIGTERM)
            self.assertEqual(relay.process.wait(DEADLINE_S), 0, relay.log())
            self.assertNotIn(PASSWORD, relay.log())

    def test_relay_killed_between_the_ack_and_the_delete_makes_no_duplicate(self):
        self.database.query(
            f"{OUTBOX} INSERT INTO outbox (type) SELECT 't' FROM generate_series(1, 5);"
            "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN OLD; END';"
            "CREATE TRIGGER hold BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION hold()"
        )
        with self.database.connect() as holder:
            holder.execute("SELECT pg_advisory_lock(1)")
            relay = Child(self, self.command())
            wait_for("the events", lambda: len(self.stored()) == 5)
            relay.kill()
        self.assertEqual(json.loads(self.once("--json").stdout), {"published": 0, "duplicates": 5})
        self.assertEqual((len(self.stored()), self.database.count("outbox")), (5, 0))

    def test_row_that_commits_after_later_ones_is_not_missed(self):
        self.database.query(f"{OUTBOX} ALTER TABLE outbox ADD sent boolean")
        with self.database.connect() as slow, slow.transaction():
            slow.execute("INSERT INTO outbox (type) VALUES ('early')")
            self.database.query("INSERT INTO outbox (type) VALUES ('late')")
            Child(self, self.command("--mark", "sent"))
            wait_for("the later row", lambda: self.database.count("outbox WHERE sent") == 1)
        wait_for("the earlier row", lambda: self.database.count("outbox WHERE sent") == 2)
        self.assertEqual(sorted(event["type"] for event in self.stored()), ["early", "late"])

    def test_two_relays_publish_no_row_twice_even_without_a_dedup_window(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"dedup_window_ms": 0})
        self.database.query(OUTBOX)
        relays = [Child(self, self.command("--batch", "10", "--poll", "1ms")) for _ in range(2)]
        for relay in relays:
            relay.await_log("no dedup window")
        self.database.query("INSERT INTO outbox (type, partition_key) SELECT n, 'k' FROM generate_series(1, 400) n")
        wait_for("an empty outbox", lambda: self.database.count("outbox") == 0)
        self.assertEqual([int(event["type"]) for event in self.stored()], list(range(1, 401)))

    def test_relay_goes_on_through_other_nodes_when_its_own_is_killed(self):
        nodes = self.cluster()
        self.broker = nodes[1]
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"partitions": 3, "dedup_window_ms": 3_600_000})
        self.database.query(OUTBOX)
        relay = Child(self, self.command())
        relay.await_log(" to topic")
        nodes[1].kill()
        self.database.query("INSERT INTO outbox (type) SELECT 't' FROM generate_series(1, 50)")
        wait_for("an empty outbox", lambda: relay.assert_running() or self.database.count("outbox") == 0)
        self.assertEqual(len(nodes[2].stored(self.topic)), 50)

    def test_bad_row_is_named_and_stops_the_relay_after_the_rows_before_it(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"required_attributes": ["subject"]})
        self.database.query(
            "CREATE TABLE outbox (id serial, type text, subject text, data text, partition_key text DEFAULT 'k');"
            "INSERT INTO outbox (type, subject, data) VALUES ('t', 's', repeat('x', 300000)), "
            "('t', 's', repeat('x', 300000)), (NULL, 's', ''), ('t', NULL, ''), ('t', 's', repeat('x', 500000)), "
            "('t', 's', '')"
        )
        for row, cause in [(3, "type"), (4, "subject"), (5, "limits.batch_bytes")]:
            self.assertRegex(self.once(status=1).stderr, f'the row with id "{row}".*{cause}')
            self.assertEqual([event["id"] for event in self.stored()], ["1", "2"])
            self.assertEqual(self.database.query("SELECT min(id) FROM outbox"), [(row,)])
            self.database.query(f"DELETE FROM outbox WHERE id = {row}")
        self.once()
        self.assertEqual([event["id"] for event in self.stored()], ["1", "2", "6"])

    def test_rows_beyond_a_rounds_bytes_and_a_requests_limit_all_arrive_in_order(self):
        self.database.query(
            f"{OUTBOX} INSERT INTO outbox (type, partition_key, data) "
            "SELECT n, 'k', to_jsonb(repeat('x', 150000)) FROM generate_series(1, 20) n"
        )
        self.once()
        self.assertEqual(
            [(int(it["type"]), len(it["data"])) for it in self.stored()], [(n, 150000) for n in range(1, 21)]
        )

    def test_row_stays_until_the_broker_has_acked_it(self):
        self.broker = self.node()
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"partitions": 1})
        self.database.query(OUTBOX)
        relay = Child(self, self.command("--poll", "10ms"))
        relay.await_log(" to topic")
        self.broker.kill()
        self.database.query("INSERT INTO outbox (type) VALUES ('kept')")
        relay.await_log("cannot publish")
        self.assertEqual(self.database.count("outbox"), 1)
        self.broker.start()
        wait_for("an empty outbox", lambda: self.database.count("outbox") == 0)
        self.assertEqual([event["type"] for event in self.stored()], ["kept"])

    def test_columns_and_expressions_keep_their_types_in_a_partitioned_table(self):
        self.database.query(
            'CREATE TABLE "Odd; name" (n bigserial, "Kind" text, at timestamp, tenant_id int, tries int, body bytea) '
            "PARTITION BY LIST (tries);"
            'CREATE TABLE one PARTITION OF "Odd; name" FOR VALUES IN (1); CREATE TABLE rest PARTITION OF "Odd; name" '
            "DEFAULT; INSERT INTO \"Odd; name\" VALUES (1, 'it''s', '2024-01-02 03:04:05.5', 7, 1, '\\x00ff'), "
            "(2, 'kept', NULL, NULL, 2, NULL)"
        )
        fields = ["id=n", 'type="Kind"', "time=at", "tries=tries", "first=n = 1", "data=body"]
        flags = [f"--map={field}" for field in fields]
        self.once("--table", '"Odd; name"', "--source", "/o'brien", "--where", "n = 1", *flags)
        attributes = {"id": "1", "source": "/o'brien", "type": "it's", "time": "2024-01-02T03:04:05.5+00:00"}
        attributes |= {"tenantid": "7", "tries": 1, "first": True, "datacontenttype": "application/octet-stream"}
        self.assertEqual(self.stored(), [attributes | {"specversion": "1.0", "data_base64": "AP8="}])
        self.assertEqual(self.database.count("rest"), 1)

    def test_debezium_preset_reads_the_event_routers_table(self):
        names = ", ".join(f"{name} varchar(255) NOT NULL" for name in ["aggregatetype", "aggregateid", "type"])
        self.database.query(f"CREATE TABLE outbox (id uuid PRIMARY KEY, {names}, payload jsonb)")
        self.assertIn(ADD_POSITION.strip(";\n"), self.once("--preset", "debezium", status=1).stderr)
        self.database.query(ADD_POSITION)
        [(name,)] = self.database.query(
            """INSERT INTO outbox VALUES (gen_random_uuid(), 'order', '7', 'OrderCreated',
            '{"total": 12345678901234567890}') RETURNING id::text"""
        )
        self.once("--preset", "debezium")
        attributes = {"specversion": "1.0", "id": name, "source": "/postgres/public.outbox", "type": "OrderCreated"}
        attributes |= {"subject": "7", "partitionkey": "7", "aggregatetype": "order"}
        data = {"datacontenttype": "application/json", "data": {"total": 12345678901234567890}}
        self.assertEqual(self.stored(), [attributes | data])

    def test_modulith_preset_completes_its_own_listeners_rows_in_both_schemas(self):
        texts = ", ".join(f"{name} text NOT NULL" for name in ["listener_id", "event_type", "serialized_event"])
        first = f"id uuid PRIMARY KEY, {texts}, publication_date timestamptz NOT NULL, completion_date timestamptz"
        for columns in [first, f"{first}, status text, completion_attempts int, last_resubmission_date timestamptz"]:
            self.database.query(
                f"DROP TABLE IF EXISTS event_publication; CREATE TABLE event_publication ({columns});"
                "INSERT INTO event_publication SELECT gen_random_uuid(), listener, 'com.shop.OrderCompleted', "
                """'{"orderId":"7"}', '2024-01-02 03:04:05Z' FROM unnest('{weirline,inventory}'::text[]) listener"""
            )
            self.once("--preset", "modulith", "--map", "partitionkey=serialized_event::jsonb->>'orderId'")
            pending = self.database.query("SELECT listener_id FROM event_publication WHERE completion_date IS NULL")
            self.assertEqual(pending, [("inventory",)])
        self.assertEqual(self.database.count("event_publication WHERE status = 'COMPLETED'"), 1)
        seen = [(event["type"], event["time"], event["partitionkey"], event["data"]) for event in self.stored()]
        self.assertEqual(seen, [("com.shop.OrderCompleted", "2024-01-02T03:04:05+00:00", "7", {"orderId": "7"})] * 2)

    def test_mistakes_are_named_at_the_start_and_certificates_are_checked_when_asked(self):
        self.database.query(OUTBOX)
        url = self.database.url
        for flags, url_used, cause in [
            (["--table", "absent"], url, 'relation "absent" does not exist'),
            (["--map", "type=tipe"], url, 'column "tipe" does not exist'),
            (["--where", "nonsense"], url, 'column "nonsense" does not exist'),
            (["--mark", "sent"], url, 'no column "sent"'),
            ([], url.replace(PASSWORD, f"{PASSWORD}-wrong"), "password authentication failed"),
            ([], f"{url}?sslmode=verify-full", "invalid peer certificate"),
            ([], re.sub(r":\d+/", f":{next(ports)}/", url), "trying again"),
            ([], f"{url}?sslmode=sometimes", "sslmode"),
        ]:
            said = self.finish(self.command(*flags, url=url_used), 1).stderr
            self.assertIn(cause, said)
            self.assertNotIn(PASSWORD, said)
        self.once("--database-ca", self.database.certificate)
        self.topic = "absent"
        self.assertIn("no topic", self.finish(self.command(), 1).stderr)
