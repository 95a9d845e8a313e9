//! Checks of the cluster as this host sees it: who is up, whose ports answer, and whose clock or release differs.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use serde_json::Value;
use ureq::http::Response;
use weirline_node::Outline;

use super::finding::Verdict;
use crate::admin::Admin;
use crate::connection::{Connection, DEFAULT_SERVER};
use crate::output::{cell, counted, items};

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const DATAGRAM_WAIT: Duration = Duration::from_secs(1);
const DATAGRAM_ATTEMPTS: usize = 3;
/// A `Date` header counts whole seconds, and may be one behind.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(3);

pub struct Cluster {
    admin: Admin,
    connection: Connection,
}

impl Cluster {
    /// Without `--server` the node of the settings is asked. Its token goes to no other address.
    pub fn new(given: &Connection, outline: Option<&Outline>) -> anyhow::Result<Cluster> {
        let mut connection = Connection { token: given.current_token()?, token_file: None, ..given.clone() };
        if let Some(outline) =
            outline.filter(|outline| given.servers == [DEFAULT_SERVER] || given.servers == [&*outline.url])
        {
            connection.servers = vec![outline.url.clone()];
            connection.token = connection.token.or_else(|| outline.admin_token.clone());
        }
        connection.ca = connection.ca.or_else(|| outline?.ca_file.clone());
        Ok(Cluster { admin: Admin::new(&connection)?, connection })
    }

    /// The body of the node's answer to a GET.
    pub fn get(&self, path: &str) -> anyhow::Result<String> {
        let response = self.request(&format!("{}{path}", self.admin.server()?), self.connection.token())?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(response.into_body())
    }

    fn request(&self, url: &str, token: Option<&str>) -> anyhow::Result<Response<String>> {
        let mut request = self.admin.agent().get(url).config().timeout_global(Some(REQUEST_LIMIT)).build();
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (head, mut body) = request.call()?.into_parts();
        Ok(Response::from_parts(head, body.read_to_string()?))
    }

    pub fn examine(&self, seeds: &[(u32, String)]) -> Vec<Verdict> {
        let mut verdicts: Vec<_> = seeds.iter().map(|(id, address)| seed(*id, address)).collect();
        match self.get("/v1/cluster").and_then(|text| Ok(serde_json::from_str::<Value>(&text)?)) {
            Ok(status) => {
                verdicts.extend(items(&status["nodes"]).iter().map(|node| self.member(node)));
                verdicts.extend(judge_whole(&status));
            }
            Err(error) => verdicts.push(Verdict::warning(
                format!("cannot ask {} about its cluster: {error}", self.connection.servers.join(",")),
                "start the node and read `journalctl -u weirline`, or give --server, --token and --ca",
            )),
        }
        verdicts
    }

    fn member(&self, node: &Value) -> Verdict {
        let [id, url, quic, state] = ["id", "url", "quic", "state"].map(|member| cell(&node[member]));
        if node["live"] != true {
            let remedy = format!("start it; if it is lost, replace it or run `weirline cluster remove {id}`");
            let trouble = if state == "down" { "is down" } else { "does not answer" };
            return Verdict::failure(format!("node {id} {trouble}"), remedy);
        }
        let asked = SystemTime::now();
        let response = match self.request(&format!("{url}/healthz"), None) {
            Ok(response) => response,
            Err(error) => {
                let remedy = "open its TCP port in each firewall, and check its node.advertise and certificate";
                return Verdict::failure(format!("node {id} is up, but not reached at {url}: {error}"), remedy);
            }
        };
        let date = response.headers().get("date").and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let skew = date.map_or(Duration::ZERO, |date| distance(date, asked, SystemTime::now()));
        if let Err(error) = knock(&quic) {
            let remedy = "open its UDP ports, one for each core, in each firewall";
            Verdict::failure(format!("node {id} is up, but QUIC is not reached at {quic}: {error}"), remedy)
        } else if skew > CLOCK_TOLERANCE {
            let detail = format!("the clock of node {id} is {} s from this host's", skew.as_secs());
            Verdict::warning(detail, "run chrony or systemd-timesyncd on both")
        } else if state != "up" {
            Verdict::warning(format!("node {id} is {state}"), format!("to end that, `weirline cluster resume {id}`"))
        } else {
            Verdict::ok(format!("node {id} answers over HTTP and QUIC"))
        }
    }
}

fn seed(id: u32, address: &str) -> Verdict {
    match first_address(address).and_then(|target| TcpStream::connect_timeout(&target, CONNECT_LIMIT)) {
        Ok(_) => Verdict::ok(format!("seed {id} answers on its peer port, {address}")),
        Err(error) if knock(address).is_ok() => Verdict::failure(
            format!("seed {id} answers at {address} over UDP, but not over TCP, which nodes now use: {error}"),
            "open its peer ports for TCP in each firewall, or upgrade it if it runs 0.1.0",
        ),
        Err(error) => Verdict::warning(
            format!("seed {id} does not answer on its peer port, {address}: {error}"),
            "start it, open its TCP peer ports in each firewall, or correct cluster.seeds",
        ),
    }
}

fn judge_whole(status: &Value) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    if status["metadata_leader"].is_null() {
        verdicts.push(Verdict::failure(
            "the metadata has no leader that the node can reach",
            "bring a majority of the nodes back",
        ));
    }
    if let Some(count @ 1..) = status["under_replicated_partitions"].as_u64() {
        let detail = format!("a replica is down or being filled in {}", counted(count, "partition"));
        verdicts.push(Verdict::warning(detail, "stop no other node until `weirline cluster wait` passes"));
    }
    if let Some(count @ 1..) = status["full_partitions"].as_u64() {
        let detail = format!("publishes are refused for want of space in {}", counted(count, "partition"));
        verdicts.push(Verdict::failure(detail, "`weirline cluster status` names what holds the space"));
    }
    let releases = BTreeSet::from_iter(items(&status["nodes"]).iter().map(|node| cell(&node["version"])));
    if releases.len() > 1 {
        let detail = format!("the nodes run different releases: {}", Vec::from_iter(releases).join(", "));
        verdicts.push(Verdict::warning(detail, "finish the upgrade"));
    }
    verdicts
}

/// How far `time` lies outside the span from `first` to `last`.
fn distance(time: SystemTime, first: SystemTime, last: SystemTime) -> Duration {
    first.duration_since(time).or_else(|_| time.duration_since(last)).unwrap_or_default()
}

fn first_address(address: &str) -> io::Result<SocketAddr> {
    Ok(address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?)
}

/// Sends a QUIC packet of a reserved version, to which a server answers with the versions that it has (RFC 9000,
/// section 6). That needs no certificate, and leaves no state in the server.
fn knock(address: &str) -> io::Result<()> {
    let target = first_address(address)?;
    let socket = if target.is_ipv4() {
        UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?
    } else {
        UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?
    };
    socket.connect(target)?;
    socket.set_read_timeout(Some(DATAGRAM_WAIT))?;
    let mut packet = b"\xc0\x1a\x2a\x3a\x4a\x08weirline\x08weirline".to_vec();
    packet.resize(1200, 0);
    for _ in 0..DATAGRAM_ATTEMPTS {
        socket.send(&packet)?;
        match socket.recv(&mut [0; 1500]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            answer => return answer.map(drop),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_clock() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        assert_eq!([90, 105, 130].map(|date| distance(at(date), at(100), at(110)).as_secs()), [10, 0, 20]);
    }

    #[test]
    fn a_seed_that_answers_only_over_udp_is_told_from_one_that_is_down() {
        let socket = UdpSocket::bind("127.0.0.9:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let answering = std::thread::spawn(move || socket.send_to(b"?", socket.recv_from(&mut [0; 1]).unwrap().1));
        assert!(format!("{:?}", seed(2, &address)).contains("over UDP, but not over TCP"));
        answering.join().unwrap().unwrap();
        assert!(format!("{:?}", seed(2, &address)).contains("seed 2 does not answer"));
    }

    #[test]
    fn a_missing_leader_missing_replicas_and_mixed_releases_are_each_named() {
        let status = |leader: Option<u32>, lacking: u32, version: &str| {
            let nodes = json!([{"version": "1.0.0"}, {"version": version}]);
            json!({"metadata_leader": leader, "under_replicated_partitions": lacking, "nodes": nodes})
        };
        assert!(judge_whole(&status(Some(1), 0, "1.0.0")).is_empty());
        let found = format!("{:?}", judge_whole(&status(None, 2, "1.1.0")));
        assert!(["no leader", "2 partitions", "1.0.0, 1.1.0"].iter().all(|part| found.contains(part)), "{found}");
    }
}
