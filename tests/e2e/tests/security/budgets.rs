//! A core's memory for publishes and for answers: who is served when it runs short, and what it counts meanwhile.

use futures_util::future::join_all;
use weirline_e2e::{event, wait_until};
use weirline_wire::Header;

use super::*;

const EVENTS: &str = "/v1/topics/orders/events";
const PAGE: &str = "/v1/topics/orders/partitions/0/events";
const FAN: &str = "/v1/topics/orders/subscriptions/fan";
const BATCH: &str = "application/cloudevents-batch+json";
const EVENT_BYTES: u64 = 300_000;
/// Two answers with a large event fit in it.
const UNSENT_BYTES: u64 = 800_000;
/// No wait ends by itself, so whoever is served did not get another's memory by a timeout.
const PATIENT_MS: u64 = 600_000;

struct Stage {
    node: Node,
    admin: Http,
    acme: Holder,
    other: Holder,
}

impl Stage {
    fn start(storage: &str, timeout_ms: u64) -> Stage {
        let settings = format!(
            "[storage]\n{storage}\n[quic]\nbody_timeout_ms = {timeout_ms}\n\
             [http]\nunsent_bytes = {UNSENT_BYTES}\nbody_timeout_ms = {timeout_ms}\nidle_timeout_ms = {PATIENT_MS}"
        );
        let (node, admin) = start(Node::builder().cores(1).settings(&settings));
        let [acme, other] = ["acme", "other"].map(|name| tenant(&admin, name, json!({})));
        for holder in [&acme, &other] {
            subscribe(holder);
            holder
                .put(FAN, json!({"mode": "broadcast", "start": "earliest", "ack_timeout_ms": PATIENT_MS}))
                .expect(201);
        }
        Stage { node, admin, acme, other }
    }

    fn gauge(&self, name: &str) -> u64 {
        metric(&self.admin, &format!("weirline_{name}")).unwrap()
    }

    /// A request of `acme` whose answer stays in the node until the test reads it, beyond a stream's first window.
    async fn ask(&self, connection: &http2::Connection, method: &str, target: &str, body: &str) -> http2::Exchange {
        connection.begin(method, target, &[("authorization", &format!("Bearer {}", self.acme.token))]).await.end(body)
    }

    async fn long_poll(&self, connection: &http2::Connection, subscriber: usize) -> http2::Exchange {
        let request = json!({"subscriber": subscriber.to_string(), "wait_ms": 300_000});
        self.ask(connection, "POST", &format!("{FAN}/pull"), &request.to_string()).await
    }

    fn wait_until_polls_are_idle(&self, count: usize) {
        wait_until("the polls to give their memory back", || {
            self.acme.get(FAN).json()["subscribers"] == count && self.gauge("http_unsent_bytes") == 0
        });
    }

    #[track_caller]
    fn assert_answers_wait(&self, waiters: u64) {
        wait_until("answers to wait for memory", || self.gauge("http_unsent_waiters") == waiters);
        let held = self.gauge("http_unsent_bytes");
        assert!((EVENT_BYTES..=UNSENT_BYTES).contains(&held), "{held} bytes are held");
    }

    fn assert_all_is_given_back(&self) {
        let gauges = ["http_unsent_bytes", "http_unsent_waiters", "publish_memory_bytes", "publish_memory_waiters"];
        wait_until("all memory to come back", || gauges.iter().all(|name| self.gauge(name) == 0));
    }

    /// Begins a publish of `acme` in each of four ways, and sends the first `sent` of its `length` bytes.
    async fn pause_uploads(&self, shared: &http2::Connection, length: usize, sent: usize) -> impl Sized + use<> {
        let (bearer, part) = (format!("Bearer {}", self.acme.token), vec![b' '; sent]);
        let authorization = format!("authorization: {bearer}");
        let [mut chunked, mut declared] = [(); 2].map(|()| tcp::Raw::connect(&self.node));
        chunked.head("POST", EVENTS, &[&authorization, "transfer-encoding: chunked"]);
        chunked.write(format!("{length:x}\r\n")).write(&part);
        declared.head("POST", EVENTS, &[&authorization, &format!("content-length: {length}")]).write(&part);
        let mut exchange = shared.begin("POST", EVENTS, &[("authorization", &bearer)]).await;
        exchange.body.send_data(part.clone().into(), false).unwrap();
        let mut quic = greeted(&self.node, &self.acme.token).await;
        let header = Header { kind: ClientFrame::PUBLISH, length }.encode();
        quic.send.write_all(&[&header[..], &part].concat()).await.unwrap();
        (chunked, declared, exchange, quic)
    }

    /// Publishes a large event in each of those ways.
    async fn assert_publishes(&self, holder: &Holder) {
        holder.publish("orders", &[large("declared")]);
        let (bearer, body) = (format!("Bearer {}", holder.token), json!([large("chunked")]).to_string());
        let head =
            [&format!("authorization: {bearer}"), &format!("content-type: {BATCH}"), "transfer-encoding: chunked"];
        let mut chunked = tcp::Raw::connect(&self.node);
        chunked.head("POST", EVENTS, &head).write(format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len()));
        chunked.response().expect(200);
        let (connection, body) = (http2::Connection::open(&self.node).await, json!([large("http2")]));
        connection.send("POST", EVENTS, &[("authorization", &bearer), ("content-type", BATCH)], body).await.expect(200);
        let (mut quic, topic) = routed(&self.node, &holder.token).await;
        let answer = quic.ask(&publish_frame(topic, &[large("quic")])).await;
        assert!(matches!(answer, ServerFrame::Published { .. }), "{answer:?}");
        let stored = holder.get(PAGE).expect(200)["events"].take();
        assert!(stored.as_array().unwrap().iter().map(|it| &it["event"]["data"]).eq([&large("")["data"]; 4]));
    }

    /// A consumer of [`FAN`] over QUIC, and its connection's first stream. It has credit, and has read no delivery.
    async fn attach(&self, holder: &Holder, subscriber: &str) -> [quic::Raw; 2] {
        let first = greeted(&self.node, &holder.token).await;
        let (topic, subscription, subscriber) = ("orders".into(), "fan".into(), Some(subscriber.into()));
        let attach = ClientFrame::Attach(Attach {
            topic,
            subscription,
            subscriber,
            reach: weirline_wire::Reach::OneNode,
            reads: Default::default(),
        });
        let credit = ClientFrame::Credit { events: 100, bytes: 1 << 30 };
        let mut stream = quic::Raw::open(&first.connection).await;
        let answer = stream.ask(&[quic::encode(&attach), quic::encode(&credit)].concat()).await;
        assert!(matches!(answer, ServerFrame::Attached { .. }), "{answer:?}");
        [stream, first]
    }
}

fn large(id: &str) -> Value {
    let mut large = event(id, "k");
    large["data"] = json!("x".repeat(EVENT_BYTES as usize));
    large
}

#[test]
fn long_polls_that_one_publish_wakes_are_answered_within_the_budget() {
    run(async {
        let stage = Stage::start("", PATIENT_MS);
        let connection = http2::Connection::open(&stage.node).await;
        let polls = join_all((0..20).map(|subscriber| stage.long_poll(&connection, subscriber))).await;
        stage.wait_until_polls_are_idle(20);
        stage.acme.publish("orders", &[large("1")]);
        stage.assert_answers_wait(18);
        for answer in join_all(polls.into_iter().map(http2::Exchange::response)).await {
            assert!(answer.expect(200)["deliveries"][0]["event"] == large("1"));
        }
        stage.assert_all_is_given_back();
    });
}

#[test]
fn streams_and_pages_are_answered_within_the_budget() {
    run(async {
        let stage = Stage::start("", PATIENT_MS);
        let connection = http2::Connection::open(&stage.node).await;
        let open =
            async |id| stage.ask(&connection, "GET", &format!("{FAN}/stream?subscriber={id}"), "").await.head().await;
        let streams = join_all((0..10).map(open)).await;
        stage.acme.publish("orders", &[large("1")]);
        stage.assert_answers_wait(8);
        let pages = join_all((0..10).map(|_| stage.ask(&connection, "GET", PAGE, ""))).await;
        stage.assert_answers_wait(18);

        let read_event = async |(_, mut body): (Response, h2::RecvStream)| {
            let mut text = Vec::new();
            while !text.ends_with(b"}\n\n") {
                text.extend(http2::next_piece(&mut body).await.unwrap());
            }
            text.len() as u64
        };
        assert!(join_all(streams.into_iter().map(read_event)).await.iter().all(|&bytes| bytes > EVENT_BYTES));
        for answer in join_all(pages.into_iter().map(http2::Exchange::response)).await {
            assert!(answer.expect(200)["events"][0]["event"] == large("1"));
        }
        stage.assert_all_is_given_back();
    });
}

#[test]
fn tenant_that_leaves_its_answers_unread_holds_up_no_other_on_any_protocol() {
    run(async {
        let stage = Stage::start("", PATIENT_MS);
        let Stage { node, acme, other, .. } = &stage;
        let connection = http2::Connection::open(node).await;
        let unread = join_all((0..24).map(|subscriber| stage.long_poll(&connection, subscriber))).await;
        stage.wait_until_polls_are_idle(24);
        let _unread_over_quic = stage.attach(acme, "quic").await;
        acme.publish("orders", &[large("1")]);
        stage.assert_answers_wait(22);

        other.publish("orders", &[large("2")]);
        assert!(
            other.post(&format!("{SUBSCRIPTION}/pull"), json!({})).expect(200)["deliveries"][0]["event"] == large("2")
        );
        assert!(other.get(PAGE).expect(200)["events"][0]["event"] == large("2"));
        other.publish("orders", &[large("3")]);
        let mut stream = tcp::Stream::open_with(node, "sse", &[&format!("authorization: Bearer {}", other.token)]);
        assert!(stream.delivery()["event"] == large("3"));
        let mut over_quic = stage.attach(other, "quic").await;
        assert!(matches!(over_quic[0].ask(&[]).await, ServerFrame::Run { .. }));

        assert_eq!(stage.gauge("http_unsent_waiters"), 22);
        drop(unread);
        stage.assert_all_is_given_back();
    });
}

#[test]
fn pull_that_gets_no_memory_is_refused_and_costs_its_events_no_attempt() {
    run(async {
        let stage = Stage::start("", 1000);
        let connection = http2::Connection::open(&stage.node).await;
        let polls = join_all((0..3).map(|subscriber| stage.long_poll(&connection, subscriber))).await;
        stage.wait_until_polls_are_idle(3);
        stage.acme.publish("orders", &[large("1")]);
        let heads = join_all(polls.into_iter().map(http2::Exchange::head)).await;
        let refused = Vec::from_iter((0..3).filter(|&subscriber| heads[subscriber].0.status == 503));
        assert_eq!(refused.len(), 1);
        drop(heads);
        stage.assert_all_is_given_back();
        let again = stage.long_poll(&connection, refused[0]).await.response().await.expect(200);
        assert_eq!(again["deliveries"][0]["attempt"], 1);
    });
}

#[test]
fn uploads_that_pause_hold_up_no_publish_of_their_own_tenant() {
    run(async {
        let stage = Stage::start("", PATIENT_MS);
        let connection = http2::Connection::open(&stage.node).await;
        let paused = join_all((0..8).map(|_| stage.pause_uploads(&connection, 16 << 20, 70_000))).await;
        // Two took all that they announced. Each of the others holds one step beyond what it sent.
        let expected = 2 * (16 << 20) + 30 * (256 << 10);
        wait_until("the uploads to take memory", || stage.gauge("publish_memory_bytes") == expected);
        stage.assert_publishes(&stage.acme).await;
        drop(paused);
        stage.assert_all_is_given_back();
    });
}

#[test]
fn tenant_that_stalls_its_uploads_leaves_publish_memory_to_others() {
    run(async {
        let stage = Stage::start("publish_memory_bytes = 1000000", PATIENT_MS);
        let authorization = format!("authorization: Bearer {}", stage.acme.token);
        let mut stalled = Vec::from_iter((0..80).map(|_| tcp::Raw::connect(&stage.node)));
        for upload in &mut stalled {
            upload.head("POST", EVENTS, &[&authorization, "content-length: 20000"]).write([b' '; 19_999]);
        }
        wait_until("it to hold nearly all", || {
            stage.gauge("publish_memory_waiters") >= 10 && stage.gauge("publish_memory_bytes") > 980_000
        });
        stage.assert_publishes(&stage.other).await;
        assert!(stage.gauge("publish_memory_waiters") >= 10);
    });
}
