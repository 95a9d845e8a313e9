//! The life of a token: where its secret may be, and how it ends.

use std::fs;

use weirline_e2e::event;
use weirline_wire::Code;

use super::*;

/// Opens every kind of stream with `token`, calls `withdraw`, and sees each of them end for `cause`.
pub async fn assert_streams_end(node: &Node, token: &str, cause: &str, withdraw: impl FnOnce()) {
    let authorization = format!("authorization: Bearer {token}");
    let mut events = tcp::Stream::open_with(node, "", &[&authorization]);
    let (mut pull, body) = (tcp::Raw::connect(node), r#"{"wait_ms": 300000}"#);
    let length = format!("content-length: {}", body.len());
    pull.head("POST", &format!("{SUBSCRIPTION}/pull"), &[&authorization, &length, "expect: 100-continue"]);
    assert_eq!(pull.response().status, 100);
    pull.write(body);
    let (producer, attached) = (greeted(node, token).await, greeted(node, token).await);
    let mut consumer = quic::Raw::open(&attached.connection).await;
    assert_eq!(consumer.ask(&attach()).await, ServerFrame::Attached { shared: true });

    withdraw();
    assert!(events.event().is_some_and(|message| message.contains("unauthenticated") && message.contains(cause)));
    assert_eq!(events.event(), None);
    assert_refused(&pull.response(), 401, cause);
    for connection in [producer.connection, attached.connection] {
        quic::assert_closed(&connection, Code::Unauthenticated).await;
    }
    node.with_token(token).get(TOPIC).expect(401);
}

#[test]
fn revoking_a_token_ends_its_streams_and_no_others() {
    run(async {
        let (mut node, admin) = start(Node::builder().cores(2));
        let [revoked, kept] = [(); 2].map(|()| issue(&admin, "default", json!({"grants": [everything()]})));
        subscribe(&kept);
        let mut stream = tcp::Stream::open_with(&node, "", &[&format!("authorization: Bearer {}", kept.token)]);
        assert_streams_end(&node, &revoked.token, "revoked", || drop(admin.delete(&revoked.path).expect(204))).await;
        kept.publish("orders", &[event("after", "k")]);
        assert_eq!(stream.delivery()["event"]["id"], "after");

        node.launch();
        weirline_e2e::wait_until("the node to be ready", || {
            let answer = revoked.try_send("GET", "/v1/whoami", &[], b"");
            assert!(!answer.is_ok_and(|answer| answer.status == 200), "a starting node took a revoked token");
            node.is_ready()
        });
        assert_eq!([revoked.get(TOPIC).status, kept.get(TOPIC).status], [401, 200]);
    });
}

#[test]
fn expired_token_is_refused_and_its_stream_ends() {
    let (node, admin) = start(Node::builder());
    subscribe(&admin);
    // A loaded machine may need longer to open the stream than a short token lasts.
    for lifetime_ms in [500, 5_000, 50_000] {
        let holder = issue(&admin, "default", json!({"grants": [everything()], "expires_in_ms": lifetime_ms}));
        let answer = holder.get(&format!("{SUBSCRIPTION}/stream"));
        assert!(answer.text().contains("expired at"), "{}", answer.text());
        assert_refused(&holder.get(TOPIC), 401, "expired at");
        if answer.status == 200 {
            return;
        }
    }
    panic!("no stream opened:\n{}", node.log());
}

fn files_hold(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| files_hold(&entry.unwrap().path(), text)),
        Err(_) => fs::read(path).is_ok_and(|bytes| memchr::memmem::find(&bytes, text.as_bytes()).is_some()),
    }
}

#[test]
fn no_secret_reaches_the_disk_a_log_an_error_a_listing_or_the_audit_trail() {
    run(async {
        let mut node = Node::builder().build();
        let directory = node.scratch().to_owned();
        node.reconfigure(|builder| with_auth(builder, &directory));
        let mut command = node.serve_command();
        command.env("WEIRLINE_LOG", "debug");
        let process = weirline_e2e::Process::start(command);
        weirline_e2e::wait_until("the node", || node.is_ready());
        let admin = node.with_token(ADMIN);
        let holder = tenant(&admin, "acme", json!({}));
        let (secret, almost) = (holder.token.rsplit_once('_').unwrap().1, format!("{}0", holder.token));
        subscribe(&holder);
        quic::Raw::connect(&node).await.refused_after(&hello(&almost), Code::Unauthenticated, "not valid").await;
        let answers = [
            node.with_token(&almost).get(TOPIC),
            node.with_token(&format!("{ADMIN}.a.b")).get(TOPIC),
            holder.get("/v1/whoami"),
            holder.get("/v1/tenants"),
            admin.get("/v1/tenants/acme/tokens"),
            admin.get(&holder.path),
            admin.delete(&format!("/v1/tenants/acme/tokens/{}", holder.token)),
            admin.get("/metrics"),
        ];
        let trail = [audit::records(&admin, 0, 4), audit::records(&admin, 1, 4)];
        let shown = answers.map(|answer| answer.text()).concat()
            + &json!(trail).to_string()
            + &process.stderr()
            + &process.stdout();
        for secret in [secret, ADMIN] {
            assert!(!shown.contains(secret), "{shown}");
            assert!(!files_hold(&node.data_dir(), secret));
        }
        assert!(files_hold(&node.data_dir(), "acme"), "the search of the files finds nothing");
    });
}
