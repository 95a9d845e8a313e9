"""`weirline relay` and psql get the same input, and must get the same session or both be refused."""

import itertools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from postgres import AS_OWNER, PASSWORD, PROGRAMS, Postgres
from support import BINARY, DEADLINE_S, HOST, Test, ports

NAME = "db.example.test"
SESSION = """(SELECT concat_ws(' ', current_user, CASE WHEN inet_client_addr() IS NULL THEN 'socket' END,
    CASE WHEN ssl THEN version ELSE 'plain' END, client_dn, nullif(current_setting('test.mark', true), ''))
    FROM pg_stat_ssl WHERE pid = pg_backend_pid())"""
PLAIN, TLS, REFUSED = "postgres plain", "postgres TLSv1.3", None
ANY_WAY = "host all all 127.0.0.0/8 scram-sha-256"
# The first four are made in the way of "Creating Certificates" in PostgreSQL's manual.
CERTIFICATES = f"""
quick=(-newkey ec -pkeyopt ec_paramgen_curve:P-256)
key() {{ openssl req -new -nodes -text "${{quick[@]}}" -out $1.csr -keyout $1.key -subj /CN=$2; }}
issue() {{ key $1 $2; openssl x509 -req -in $1.csr -CA $3.crt -CAkey $3.key -CAcreateserial -out $1.crt "${{@:4}}"; }}
authority=(-extfile /etc/ssl/openssl.cnf -extensions v3_ca)
openssl req -new -x509 -days 365 -nodes -text -out own.crt -keyout own.key -subj /CN={NAME}
key root root; openssl x509 -req -in root.csr -text "${{authority[@]}}" -signkey root.key -out root.crt
issue direct {NAME} root
issue middle middle root "${{authority[@]}}"; issue chained {NAME} middle; cat middle.crt >> chained.crt
issue named {NAME} root -extfile <(echo 'subjectAltName=DNS:*.other.test,IP:{HOST}')
issue expired {NAME} root -days -1
issue unfit {NAME} root -extfile <(echo extendedKeyUsage=clientAuth)
issue stray {NAME} direct; cat direct.crt >> stray.crt
issue narrow narrow root -extfile <(printf 'basicConstraints=CA:TRUE\\nnameConstraints=permitted;DNS:other.test')
issue outside a narrow -extfile <(echo subjectAltName=DNS:{NAME}); cat narrow.crt >> outside.crt
issue inside a narrow -extfile <(echo subjectAltName=DNS:a.other.test); cat narrow.crt >> inside.crt
key namesake root; openssl x509 -req -in namesake.csr "${{authority[@]}}" -signkey namesake.key -out namesake.crt
issue client holder root
openssl pkey -in client.key -aes256 -passout pass:sesame -out locked.key
install -m 644 client.key open.key
printf '[ca]\\ndefault_ca=own\\n[own]\\ndatabase=index\\ndefault_md=sha256\\ndefault_crl_days=1' > ca.cnf; touch index
ca() {{ openssl ca -config ca.cnf -cert root.crt -keyfile root.key "$@"; }}
ca -gencrl -out empty.crl; ca -revoke direct.crt; mkdir lists; ca -gencrl -out lists/full.crl; openssl rehash lists
"""


class Connections(Test):
    numbers = itertools.count()

    @classmethod
    def setUpClass(cls):
        owner = Test()
        cls.addClassCleanup(owner.doCleanups)
        cls.database, cls.broker, cls.files = Postgres(owner), owner.node(), owner.folder()
        cls.broker.call("PUT", "/v1/topics/t", {"partitions": 1})
        cls.database.query(
            "CREATE TABLE outbox AS SELECT generate_series(0, 999) id, 't' type; CREATE USER holder SUPERUSER;"
            "CREATE USER odd SUPERUSER PASSWORD 'a :@/\\''b'"
        )
        owner.finish(["bash", "-ec", CERTIFICATES], cwd=cls.files)

    def serve(self, certificate=None, rules=ANY_WAY, **settings):
        if certificate:
            copies = {"cert": f"{certificate}.crt", "key": f"{certificate}.key", "ca": "root.crt"}
            for kind, name in copies.items():
                settings[f"ssl_{kind}_file"] = copy = shutil.copy(self.files / name, self.database.folder)
                if AS_OWNER:
                    shutil.chown(copy, "postgres")
        self.database.configure(rules, **settings)
        self.database.stop()
        self.database.start()

    def home(self, files):
        """Variables for a home folder with these private files: texts, or copies."""
        folder = self.folder()
        (folder / ".postgresql").mkdir()
        for name, content in files.items():
            (folder / name).write_text(content if isinstance(content, str) else content.read_text())
            (folder / name).chmod(0o600)
        return {"HOME": str(folder)}

    def sessions(self, number, text, variables):
        usual = {"PATH": os.environ["PATH"], "HOME": str(self.files), "PGSYSCONFDIR": str(self.files)}
        usual |= {"PGHOST": HOST, "PGPORT": str(self.database.port), "PGUSER": "postgres", "PGPASSWORD": PASSWORD}
        environment = {name: value for name, value in (usual | variables).items() if value is not None}
        options = {"env": environment, "cwd": self.files, "stdin": subprocess.DEVNULL, "start_new_session": True}
        options |= {"capture_output": True, "text": True, "timeout": DEADLINE_S}
        database = ["--dbname", text] if text else []
        psql = subprocess.run([PROGRAMS / "psql", "-XAtwc", f"SELECT {SESSION}", *database], **options)
        command = [BINARY, "relay", "t", "--once", "--server", self.broker.url, "--order-by", "id"]
        command += ["--where", f"id = {number}", "--map", f"data={SESSION}", *(["--database", text] if text else [])]
        relay = subprocess.run(command, **options)
        found = [event["data"] for event in self.broker.stored("t") if event["id"] == str(number)]
        self.assertEqual(relay.returncode, 0 if found else 1, relay.stderr)
        self.assertNotIn(PASSWORD, relay.stderr)
        return psql.stdout.strip() or REFUSED, found[0] if found else REFUSED, psql.stderr + relay.stderr

    def check(self, *cases):
        """A case is a connection string, variables, and the session; or psql's and then the relay's."""
        with ThreadPoolExecutor(8) as pool:
            runs = [pool.submit(self.sessions, next(self.numbers), *case[:2]) for case in cases]
        for (text, variables, *expected), run in zip(cases, runs, strict=True):
            with self.subTest(text=text, variables=variables):
                psql, relay, said = run.result()
                self.assertEqual((psql, relay), (expected[0], expected[-1]), said)

    def test_parameters_come_from_the_string_then_a_service_then_the_variables(self):
        self.serve(rules=f"{ANY_WAY}\nlocal all all scram-sha-256")
        port, closed, socket = self.database.port, next(ports), self.database.folder
        service = self.home({".pg_service.conf": f"# ours\n[a]\nport={closed}\n[b]\nport={port}\nsslmode=disable\n"})
        lines = f"{HOST}:{closed}:*:*:wrong\n*:*:*:odd:a \\:@/\\\\'b\n{HOST}:{port}:postgres:postgres:{PASSWORD}\n"
        passwords = self.home({".pgpass": lines}) | {"PGPASSWORD": None}
        (self.files / "open.pgpass").write_text(lines)
        (self.files / "open.pgpass").chmod(0o644)
        self.check(
            ("", {}, TLS),
            ("postgres", {"PGDATABASE": "absent"}, TLS),
            ("", {"PGDATABASE": "absent"}, REFUSED),
            ("postgresql://", {"PGSSLMODE": "disable", "PGOPTIONS": "-c test.mark=set"}, f"{PLAIN} set"),
            (f"postgres://{HOST}/postgres?sslmode=prefer", {"PGSSLMODE": "disable"}, TLS),
            (f"postgres://odd:a%20%3A%40%2F%5C'b@{HOST}:{port}/postgres", {"PGPORT": str(closed)}, "odd TLSv1.3"),
            (r"user = odd password='a :@/\\\'b' dbname=postgres", {}, "odd TLSv1.3"),
            (f"hostaddr={HOST}", {"PGHOST": None}, TLS),
            (f"host={NAME}", {"PGHOSTADDR": HOST}, TLS),
            (f"postgres://{HOST}:{closed},{HOST}:{port}?target_session_attrs=read-write", {}, TLS),
            ("target_session_attrs=read-write options=--default_transaction_read_only=on", {}, REFUSED),
            (f"host={HOST},{HOST} port={port},{port},{port}", {}, REFUSED),
            ("sslmode=verify-full", {"PGHOST": str(socket)}, "postgres socket plain"),
            (f"host={socket} requirepeer=nobody", {}, REFUSED),
            (f"host={socket} requirepeer={socket.owner()}", {}, "postgres socket plain"),
            ("service=b", service | {"PGPORT": str(closed)}, PLAIN),
            ("sslmode=prefer", service | {"PGSERVICE": "b"}, TLS),
            ("service=c", service, REFUSED),
            ("", passwords, TLS),
            ("user=odd dbname=postgres", passwords, "odd TLSv1.3"),
            ("passfile=open.pgpass", passwords, REFUSED),
            ("connect_timeout=9 keepalives_count=3 client_encoding=UTF8 gssencmode=disable sslsni=0", {}, TLS),
            ("channel_binding=require", {}, TLS),
            ("sslmode=disable", {"PGCHANNELBINDING": "require"}, REFUSED),
            ("sslmode=''", {"PGSSLMODE": "verify-full"}, REFUSED),
            ("ssl_max_protocol_version=TLSv1.2", {}, "postgres TLSv1.2"),
            ("sslmode=allow", {}, PLAIN),
            ("sslmod=disable", {}, REFUSED),
        )

    def test_modes_that_ask_for_tls_refuse_a_server_without_it(self):
        self.serve(ssl="off")
        self.check(
            *(("", {"PGSSLMODE": mode}, PLAIN) for mode in ["disable", "allow", "prefer"]),
            *(("sslrootcert=root.crt", {"PGSSLMODE": it}, REFUSED) for it in ["require", "verify-ca", "verify-full"]),
            ("", {"PGSSLMODE": "verify-full"}, REFUSED),
            ("", {"PGREQUIRESSL": "1"}, REFUSED),
            ("postgres://?ssl=true", {}, REFUSED),
        )

    def test_allow_and_prefer_try_the_other_way(self):
        for rule, session in [("hostssl", TLS), ("hostnossl", PLAIN)]:
            self.serve(rules=f"{rule} all all 127.0.0.0/8 scram-sha-256")
            self.check(("sslmode=allow", {}, session), ("sslmode=prefer", {}, session))

    def test_certificates_of_postgresqls_manual_are_checked_as_psql_checks_them(self):
        named = {"PGHOST": NAME, "PGHOSTADDR": HOST}
        for certificate, root in [("own", "own.crt"), ("direct", "root.crt"), ("chained", "root.crt")]:
            self.serve(certificate)
            self.check(
                ("", {}, TLS),
                (f"sslmode=verify-full sslrootcert={root}", named, TLS),
                (f"sslmode=verify-full sslrootcert={root} ssl_max_protocol_version=TLSv1.2", named, "postgres TLSv1.2"),
                ("sslmode=verify-full", named | self.home({".postgresql/root.crt": self.files / root}), TLS),
                (f"sslmode=verify-full sslrootcert={root}", {}, REFUSED),
                ("sslmode=verify-ca", {"PGSSLROOTCERT": root}, TLS),
                ("sslmode=verify-ca sslrootcert=namesake.crt", {}, REFUSED),
                ("sslmode=verify-ca sslrootcert=middle.crt", {}, REFUSED),
                ("sslmode=verify-ca sslrootcert=absent.crt", {}, REFUSED),
                ("sslmode=verify-ca", {}, REFUSED),
                ("sslrootcert=namesake.crt", {}, PLAIN),
                (f"sslmode=require sslrootcert={root}", named, TLS),
                # Here alone the relay is stricter.
                ("sslmode=require", named, TLS, REFUSED),
                (f"sslmode=require sslrootcert={root}", {}, TLS, REFUSED),
            )

    def test_names_dates_uses_and_revocations_are_checked_as_psql_checks_them(self):
        def full(host, more=""):
            return f"sslmode=verify-full sslrootcert=root.crt hostaddr={HOST} host='{host}' {more}", {}

        for certificate, cases in {
            "named": [(*full(host), TLS) for host in ["A.other.test", HOST]]
            + [(*full(host), REFUSED) for host in [NAME, "a.b.other.test", "other.test", ""]],
            "expired": [(*full(NAME), REFUSED)],
            "unfit": [(*full(NAME), REFUSED)],
            "stray": [(*full(NAME), REFUSED)],
            "outside": [(*full(NAME), REFUSED)],
            "inside": [(*full("a.other.test"), TLS)],
            "direct": [(*full(NAME, "sslcrl=empty.crl"), TLS)]
            + [(*full(NAME, lists), REFUSED) for lists in ["sslcrl=lists/full.crl", "sslcrldir=lists"]],
            "chained": [(*full(NAME, "sslcrl=empty.crl"), REFUSED)],
        }.items():
            with self.subTest(certificate):
                self.serve(certificate)
                self.check(*cases)

    def test_client_certificate_is_shown_as_psql_shows_it(self):
        self.serve("direct", "hostssl all holder 127.0.0.0/8 cert\nhost all postgres 127.0.0.0/8 scram-sha-256")
        holder, session = {"PGUSER": "holder", "PGDATABASE": "postgres"}, "holder TLSv1.3 /CN=holder"
        usual = {f".postgresql/postgresql.{ending}": self.files / f"client.{ending}" for ending in ["crt", "key"]}
        self.check(
            ("sslcert=client.crt sslkey=client.key", holder, session),
            ("", holder | {"PGSSLCERT": "client.crt", "PGSSLKEY": "client.key"}, session),
            ("", holder | self.home(usual), session),
            ("sslcert=client.crt sslkey=locked.key sslpassword=sesame", holder, session),
            ("sslcert=client.crt sslkey=locked.key sslpassword=wrong", holder, REFUSED),
            ("sslcert=client.crt sslkey=open.key", holder, REFUSED),
            ("sslcert=client.crt sslkey=direct.key", holder, REFUSED),
            ("", holder, REFUSED),
        )
