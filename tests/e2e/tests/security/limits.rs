//! What those without a credential can make a node hold.

use std::io::Write;
use std::net::TcpStream;

use weirline_e2e::{event, wait_for};
use weirline_wire::{Code, Header};

use super::*;

#[test]
fn at_the_connection_limit_strangers_make_way_for_callers() {
    let (node, _admin) = start(Node::builder().settings("[http]\nconnections = 4\nidle_timeout_ms = 600000"));
    let authorization = format!("authorization: Bearer {ADMIN}");
    let status = |raw: &mut tcp::Raw, headers: &[&str]| raw.head("GET", "/v1/whoami", headers).response().status;
    let connect = |headers: &[&str], expected: u16| {
        let mut raw = tcp::Raw::connect(&node);
        assert_eq!(status(&mut raw, headers), expected);
        raw
    };
    let mut oldest = connect(&[&authorization], 200);
    let strangers = [(); 8].map(|()| connect(&[], 401));
    let _callers = [(); 3].map(|()| connect(&[&authorization], 200));
    strangers.into_iter().for_each(|mut stranger| stranger.assert_closed());
    assert_eq!(status(&mut oldest, &[&authorization]), 200);
    connect(&[&authorization], 503);
}

/// A field of the node's `/proc/PID/status`.
fn memory_mib(node: &mut Node, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.process().id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

/// From now on the kernel refuses the node more than `more_mib` of further memory, touched or not, which ends it.
fn cap_memory(node: &mut Node, more_mib: u64) {
    let bytes = (memory_mib(node, "VmData:") + more_mib) << 20;
    let (id, cap) = (node.process().id() as libc::pid_t, libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
    // SAFETY: `cap` outlives the call, and a null pointer asks for no old value.
    assert_eq!(unsafe { libc::prlimit(id, libc::RLIMIT_DATA, &cap, std::ptr::null_mut()) }, 0);
}

/// Over 1 GiB is announced and 250 MiB sent, on connections that stay open. No announced body is sent before its
/// refusal has come, so each is refused from its head alone.
#[test]
#[ignore = "part of the system suite `security`"]
fn input_past_each_limit_is_refused_under_a_memory_cap() {
    const CAP_MIB: u64 = 256;
    run(async {
        let (mut node, admin) = start(Node::builder().settings("[http]\nheader_timeout_ms = 60000"));
        cap_memory(&mut node, CAP_MIB);
        let holder = tenant(&admin, "acme", json!({}));
        subscribe(&holder);
        let (events, authorization) = (format!("{TOPIC}/events"), format!("authorization: Bearer {}", holder.token));
        let (resting, mut held, mut held_quic) = (memory_mib(&mut node, "VmHWM:"), Vec::new(), Vec::new());
        let mut slowest = std::time::Duration::ZERO;

        let _unfinished = [(); 400].map(|()| {
            let mut stream = TcpStream::connect(node.http_address()).unwrap();
            write!(stream, "GET /healthz HTTP/1.1\r\nx-padding: {}", "a".repeat(60_000)).unwrap();
            stream
        });
        holder.get(TOPIC).expect(200);
        let (long_header, many_headers) = (format!("x-padding: {}", "a".repeat(70_000)), vec!["x: y"; 300]);
        let body = vec![b' '; 4 << 20];
        for _ in 0..20 {
            for (method, target, headers, sends_body, status) in [
                ("POST", events.as_str(), vec!["content-length: 4194304"], true, 401),
                ("POST", &events, vec![&authorization, "content-length: 16777217"], true, 413),
                ("PUT", TOPIC, vec![&authorization, "content-length: 4194305"], true, 413),
                ("GET", TOPIC, vec![&long_header], false, 431),
                ("GET", TOPIC, many_headers.clone(), false, 431),
            ] {
                let (mut raw, started) = (tcp::Raw::connect(&node), std::time::Instant::now());
                assert_eq!(raw.head(method, target, &headers).response().status, status, "{method} {target}");
                slowest = slowest.max(started.elapsed());
                raw.write(if sends_body { &body[..] } else { &[] });
                held.push(raw);
            }
            let announce = |kind, length| Header { kind, length }.encode();
            quic::Raw::connect(&node)
                .await
                .refused_after(&announce(ClientFrame::HELLO, 1 << 20), Code::TooLarge, "hello")
                .await;
            for (kind, length) in [(ClientFrame::PUBLISH, 32 << 20), (ClientFrame::LOOKUP, 1 << 20)] {
                greeted(&node, &holder.token).await.refused_after(&announce(kind, length), Code::TooLarge, "").await;
            }
            let mut stranger = quic::Raw::connect(&node).await;
            stranger
                .send
                .write_all(&[&announce(ClientFrame::HELLO, 16 << 10)[..], &[0; 16_000]].concat())
                .await
                .unwrap();
            held_quic.push(stranger);
        }

        let with = |name: &str, value: Value| {
            let mut event = event(1, "k");
            event[name] = value;
            event
        };
        let mut crowded = event(1, "k");
        (0..128).for_each(|index| crowded[format!("x{index}")] = json!(1));
        for (event, setting) in [
            (with("data", json!("x".repeat(15 << 20))), "limits.event_bytes"),
            (with("subject", json!("x".repeat(17 << 10))), "limits.attribute_value_bytes"),
            (crowded, "limits.attributes"),
        ] {
            assert_refused(&holder.try_publish("orders", &[event]).unwrap(), 413, setting);
        }
        let deep = (0..70).fold(json!({"exact": {"type": "a"}}), |inner, _| json!({"not": inner}));
        for (filter, setting) in [(deep, "filter_depth"), (json!({"sql": "(".repeat(3 << 20)}), "filter_bytes")] {
            assert_refused(&holder.put(SUBSCRIPTION, json!({"filters": [filter]})), 400, setting);
        }
        assert_refused(&holder.put("/v1/topics/wide", json!({"partitions": 4097})), 400, "limits.partitions");

        wait_for("a publish", || holder.try_publish("orders", &[event(2, "k")]).ok().filter(|it| it.status == 200));
        let peak = memory_mib(&mut node, "VmHWM:");
        println!("peak memory {peak} MiB, from {resting} MiB at rest; the slowest refusal of a head took {slowest:?}");
        assert!(peak < CAP_MIB, "{peak} MiB");
    });
}
