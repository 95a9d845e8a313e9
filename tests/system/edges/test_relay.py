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
from postgres import PASSWORD, PgBouncer, Postgres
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
            "CREATE TABLE outbox (id serial, type text, data text);"
            "INSERT INTO outbox (type) SELECT 't' FROM generate_series(1, 5);"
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

    def left(self):
        return [number for (number,) in self.database.query("SELECT id FROM outbox ORDER BY id")]

    def test_bad_row_is_named_and_holds_back_only_its_own_key_until_it_is_fixed(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"required_attributes": ["subject"]})
        self.database.query(
            "CREATE TABLE outbox (id serial, type text DEFAULT 't', subject text DEFAULT 's', data text DEFAULT '1', "
            "partition_key text);"
            "INSERT INTO outbox (partition_key) SELECT nullif(key, '-') "
            "FROM generate_series(1, 40) n, unnest('{a,b,c,d,e,-,good}'::text[]) WITH ORDINALITY keys (key, place) "
            "ORDER BY n, place;"
            "UPDATE outbox SET type = NULL WHERE id IN (8, 13, 22); UPDATE outbox SET subject = NULL WHERE id = 9;"
            "UPDATE outbox SET data = repeat('1', 100000) WHERE id = 10; UPDATE outbox SET data = '{' WHERE id = 11;"
            "UPDATE outbox SET data = repeat('1', 3000000) WHERE id = 12"
        )
        flags = ["--map", "data=CASE WHEN length(data) = 1 THEN data::jsonb::text ELSE repeat(data, 5) END"]
        said = self.once(*flags, status=1).stderr
        causes = {8: 'type.*key "a"', 9: "subject", 10: "limits.batch_bytes", 11: "json", 12: "batch_bytes", 13: "type"}
        for row, cause in causes.items():
            self.assertRegex(said, f'the row with id "{row}".*{cause}')
        self.assertIn("6 rows cannot be published", said)
        self.assertEqual(self.left(), [row for row in range(8, 281) if 1 <= row % 7 <= 5 or row == 13])

        relay = Child(self, self.command(*flags))
        relay.await_log("cannot be published", 6)
        self.database.query("INSERT INTO outbox (partition_key) VALUES ('a'), ('good')")
        wait_for("the good key's new row", lambda: relay.assert_running() or self.left()[-1] == 281)
        self.database.query(
            "DELETE FROM outbox WHERE id = 12; UPDATE outbox SET type = 't', subject = 's', data = '1' WHERE id < 30"
        )
        wait_for("an empty outbox", lambda: relay.assert_running() or not self.left())
        events = self.stored()
        self.assertEqual(sorted(int(event["id"]) for event in events), [row for row in range(1, 283) if row != 12])
        for key in "abcde":
            rows = [int(event["id"]) for event in events if event.get("partitionkey") == key]
            self.assertEqual(rows, sorted(rows))
        self.assertEqual(relay.log().count("cannot be published"), 6)

    def test_row_on_which_the_condition_or_the_key_raises_an_error_stops_no_other(self):
        self.database.query(
            "CREATE TABLE outbox (id serial, type text DEFAULT 't', data text DEFAULT '', key text, wanted text);"
            "INSERT INTO outbox (key, wanted) VALUES ('1', 'yes'), ('1', 'perhaps'), ('1', 'yes'), ('1', 'hardly'), "
            "('one', 'yes'), ('two', 'no');"
            "INSERT INTO outbox (key, wanted) SELECT 2, 'yes' FROM generate_series(1, 60);"
            "INSERT INTO outbox (key, wanted) VALUES ('three', 'yes'), ('2', 'yes')"
        )
        said = self.once("--map", "partitionkey=key::int", "--where", "wanted::boolean", status=1).stderr
        self.assertEqual(re.findall(r'row with id "(\d+)"', said), ["2", "5", "67"])
        self.assertEqual((self.left(), len(self.stored())), ([2, 3, 4, 5, 6, 67], 62))

    def test_many_rows_that_the_topic_refuses_do_not_keep_the_last_one_back(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"required_attributes": ["partitionkey"]})
        self.database.query(
            f"{OUTBOX} INSERT INTO outbox (type) SELECT 't' FROM generate_series(1, 150);"
            "INSERT INTO outbox (type, partition_key) VALUES ('last', 'k')"
        )
        self.assertIn("150 rows cannot be published", self.once(status=1).stderr)
        self.assertEqual([event["type"] for event in self.stored()], ["last"])

    def test_row_that_breaks_a_schema_is_named_with_the_path_and_the_rule(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}/schemas/t", {"properties": {"total": {"minimum": 0}}})
        self.database.query(
            f"{OUTBOX} INSERT INTO outbox (type, data) "
            "SELECT 't', jsonb_build_object('total', n) FROM unnest('{1,-1,2}'::int[]) n"
        )
        self.assertRegex(self.once(status=1).stderr, "the row with id .*/total.*minimum")
        self.assertEqual(sorted(event["data"]["total"] for event in self.stored()), [1, 2])

    def test_row_whose_id_was_used_before_is_stored_and_a_true_repeat_is_not(self):
        table = "CREATE TABLE outbox (id serial, type text DEFAULT 't', partition_key text DEFAULT 'k', data jsonb);"
        rows = "INSERT INTO outbox (data) SELECT to_jsonb(n) FROM unnest('{%s}'::int[]) n"
        self.database.query(table + rows % "1,2")
        self.once()
        # The first is just like the earlier row with its id.
        self.database.query("TRUNCATE outbox RESTART IDENTITY;" + rows % "1,3,4")
        self.once()
        namesake = Postgres(self)
        namesake.query(table + rows % "1,5")
        self.once(url=namesake.url)
        self.assertEqual([event["data"] for event in self.stored()], [1, 2, 1, 3, 4, 1, 5])
        self.assertEqual([event["id"] for event in self.stored()], list("1212312"))

        self.database.query("TRUNCATE outbox; ALTER TABLE outbox ADD name uuid DEFAULT md5('')::uuid")
        for data, published, duplicates in [("6,7", 2, 0), ("6,8,7", 1, 2)]:
            self.database.query(rows % data)
            counts = json.loads(self.once("--json", "--map", "id=name").stdout)
            self.assertEqual(counts, {"published": published, "duplicates": duplicates})
        self.assertEqual([event["data"] for event in self.stored()][7:], [6, 7, 8])

    def test_large_object_is_published_by_its_content(self):
        for column in ["oid", "lo"]:
            self.database.query(
                "CREATE EXTENSION IF NOT EXISTS lo; DROP TABLE IF EXISTS outbox;"
                f"CREATE TABLE outbox (id serial, type text DEFAULT 't', partition_key int DEFAULT 1, data {column});"
                "INSERT INTO outbox (data) VALUES (lo_from_bytea(0, '[1]')), (NULL), (7)"
            )
            said = self.once("--map", "datacontenttype='application/json'", status=1).stderr
            self.assertRegex(said, 'the row with id "3".*large object 7 does not exist')
            self.assertEqual(self.left(), [3])
        self.assertEqual([event.get("data") for event in self.stored()], [[1], None] * 2)

    def test_relays_share_a_table_through_pgbouncer_in_transaction_mode(self):
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"dedup_window_ms": 0})
        self.database.query(
            "CREATE TYPE kind AS ENUM ('sold');"
            "CREATE TABLE outbox (id serial, type kind, partition_key text, data jsonb)"
        )
        pool = PgBouncer(self, self.database)
        command = self.command("--batch", "10", "--poll", "5ms", url=pool.url)
        relays = [Child(self, command) for _ in range(3)]
        for relay in relays:
            relay.await_log(" to topic")
        self.database.query("INSERT INTO outbox (type, partition_key) SELECT 'sold', 'k' FROM generate_series(1, 300)")
        wait_for("an empty outbox", lambda: not self.left())
        self.assertEqual([int(event["id"]) for event in self.stored()], list(range(1, 301)))
        for relay in relays:
            relay.assert_running()
            self.assertNotIn("trying again", relay.log())

    def test_applications_own_tenants_are_published_under_a_token(self):
        secret = self.folder() / "admin.token"
        secret.write_text("a" * 40)
        self.broker = self.node(f'[auth]\nadmin_token_file = "{secret}"\n')
        self.broker.token = secret.read_text()
        self.broker.call("PUT", "/v1/tenants/acme", {})
        owner, publisher = (
            self.broker.call("POST", "/v1/tenants/acme/tokens", {"grants": [{"topics": "*", "actions": actions}]})
            for actions in (["manage", "consume"], ["publish"])
        )
        self.broker.token = owner["token"]
        self.broker.call("PUT", f"/v1/topics/{self.topic}", {"partitions": 1})
        self.database.query(
            f"{OUTBOX} ALTER TABLE outbox ADD tenant_id text;"
            "INSERT INTO outbox (type, tenant_id) VALUES ('t', 'customer-7'), ('t', 'acme'), ('t', NULL)"
        )
        self.once("--token", publisher["token"])
        tenants = [(event.get("tenantid"), event.get("outboxtenantid")) for event in self.stored()]
        self.assertEqual(tenants, [(None, "customer-7"), ("acme", "acme"), (None, None)])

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

    def test_modulith_preset_keeps_to_its_listener_under_a_condition(self):
        self.database.query(
            "CREATE TABLE event_publication AS SELECT gen_random_uuid() id, listener_id, event_type, "
            "'{}' serialized_event, now() publication_date, NULL::timestamptz completion_date "
            "FROM unnest('{weirline,inventory}'::text[]) listener_id, unnest('{X,Y}'::text[]) event_type"
        )
        completed = "SELECT listener_id, event_type FROM event_publication WHERE completion_date IS NOT NULL ORDER BY 1"
        self.once("--preset", "modulith", "--where", "event_type = 'Z' OR event_type = 'X'")
        self.assertEqual(self.database.query(completed), [("weirline", "X")])
        self.once("--preset", "modulith", "--listener", "inventory", "--where", "event_type = 'Y'")
        self.assertEqual(self.database.query(completed), [("inventory", "Y"), ("weirline", "X")])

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
