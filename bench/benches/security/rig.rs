//! A node of one core, its tenants, and their loads.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Node, Process, event};

pub const ADMIN: &str = "the-admin-token-of-this-benchmark";
pub const TOPIC: &str = "/v1/topics/bench";

pub fn secured_node() -> Node {
    let mut node = Node::builder().build();
    let file = node.scratch().join("admin.token");
    std::fs::write(&file, ADMIN).unwrap();
    node.reconfigure(|builder| builder.settings(&format!("[auth]\nadmin_token_file = {file:?}")));
    node.restart();
    node
}

/// Makes a tenant, and gives its token.
pub fn tenant(node: &Node, name: &str, quotas: Value) -> String {
    let admin = node.with_token(ADMIN);
    admin.put(&format!("/v1/tenants/{name}"), json!({"quotas": quotas})).expect(201);
    let grants =
        json!({"grants": [{"topics": "bench*", "actions": ["publish", "manage"]}], "expires_in_ms": 86_400_000});
    admin.post(&format!("/v1/tenants/{name}/tokens"), grants).expect(200)["token"].as_str().unwrap().to_owned()
}

/// Starts `weirline bench`, which publishes events of 1 KiB over QUIC.
pub fn over_quic(node: &Node, token: &str, flags: &str) -> Process {
    Process::start(
        node.command(&Vec::from_iter(["bench", "--json", "--token", token].into_iter().chain(flags.split(' ')))),
    )
}

pub fn figure(mut run: Process, name: &str) -> f64 {
    serde_json::from_str::<Value>(&run.finish().success()).unwrap()[name].as_f64().unwrap()
}

/// Publishes `batch` events of 1 KiB at a time on each of `connections` while `work` runs, taking no notice of
/// `Retry-After`. Gives the result of `work`, and the numbers of requests that were stored and refused.
pub fn over_http<T>(
    node: &Node,
    token: &str,
    (connections, batch): (usize, usize),
    work: impl FnOnce() -> T,
) -> (T, [u64; 2]) {
    let mut sample = event(1, "k");
    sample["data"] = json!("x".repeat(1024));
    let body = json!(vec![sample; batch]).to_string();
    let request = format!(
        "POST {TOPIC}/events HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n\
         content-type: application/cloudevents-batch+json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let (address, done) = (node.http_address(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let senders: Vec<_> = (0..connections).map(|_| scope.spawn(|| repeat(address, &request, &done))).collect();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Relaxed);
        let counts = senders.into_iter().map(|sender| sender.join().unwrap().unwrap());
        (result.unwrap(), counts.fold([0, 0], |sum, counts| [sum[0] + counts[0], sum[1] + counts[1]]))
    })
}

fn repeat(address: SocketAddr, request: &str, done: &AtomicBool) -> io::Result<[u64; 2]> {
    let (mut stream, mut counts, mut line) = (BufReader::new(TcpStream::connect(address)?), [0, 0], String::new());
    stream.get_ref().set_nodelay(true)?;
    stream.get_ref().set_read_timeout(Some(DEADLINE))?;
    while !done.load(Relaxed) {
        stream.get_mut().write_all(request.as_bytes())?;
        let mut length = 0;
        while line != "\r\n" {
            line.clear();
            assert_ne!(stream.read_line(&mut line)?, 0, "the node closed the connection");
            match line.trim_end().split_once(' ') {
                Some(("HTTP/1.1", "200 OK")) => counts[0] += 1,
                Some(("HTTP/1.1", "429 Too Many Requests")) => counts[1] += 1,
                Some(("HTTP/1.1", other)) => panic!("a publish got {other}"),
                Some(("content-length:", bytes)) => length = bytes.parse().unwrap(),
                _ => {}
            }
        }
        line.clear();
        io::copy(&mut stream.by_ref().take(length), &mut io::sink())?;
    }
    Ok(counts)
}

/// The lower quartile, the median and the upper quartile.
pub fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
