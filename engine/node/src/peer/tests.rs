use std::cell::Cell;
use std::future::Future;
use std::net::SocketAddr;
use std::path::Path;

use bytes::Buf;
use futures_util::future::select;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use weirline_io::{TcpStream, TlsReader, accept_tls, bind_tcp, connect_tls, spawn, timeout};

use super::dial::Connection;
use super::hello::{Hello, REFUSAL, REST_BYTES, START_BYTES};
use super::*;
use crate::config::TlsTable;
use crate::tls::Credentials;

const DEADLINE: Duration = Duration::from_secs(60);
/// Longer than a test may take.
const NEVER: Duration = Duration::from_secs(120);
const QUEUE_BYTES: usize = 1 << 20;

struct End {
    peers: Rc<Peers>,
    address: String,
    received: Rc<RefCell<Vec<Bytes>>>,
}

fn run(test: impl Future<Output = ()>) {
    weirline_io::block_on(async { timeout(DEADLINE, test).await.expect("the test hung") });
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(2)).await;
    }
}

fn socket(ip: &str) -> std::net::TcpListener {
    bind_tcp(SocketAddr::new(ip.parse().unwrap(), 0), 1).unwrap().remove(0)
}

fn self_signed() -> Credentials {
    Credentials::self_signed(tempfile::tempdir().unwrap().path()).unwrap()
}

/// An end that does not accept yet.
fn deaf_end(socket: std::net::TcpListener, credentials: &Credentials, timeout: Duration) -> End {
    let (server, client) = (credentials.peer_server().into(), credentials.peer_client().into());
    let address = socket.local_addr().unwrap().to_string();
    let identity = credentials.secret(&address);
    let peers = Peers::new(socket, PeerSettings { timeout, queue_bytes: QUEUE_BYTES, identity, server, client });
    End { peers: peers.unwrap(), address, received: Rc::default() }
}

fn end(socket: std::net::TcpListener, credentials: &Credentials, timeout: Duration) -> End {
    let end = deaf_end(socket, credentials, timeout);
    let received = end.received.clone();
    end.peers.listen(move |mut frame| received.borrow_mut().push(frame.copy_to_bytes(frame.remaining())));
    end
}

fn plain_end() -> End {
    end(socket("127.0.0.1"), &self_signed(), NEVER)
}

/// Sends `word` again and again, as heartbeats do, until it arrives.
async fn repeat_until_heard(from: &End, address: &str, to: &End, word: &'static str) {
    while !to.received.borrow().contains(&word.into()) {
        from.peers.send(address, Lane::Control, vec![word.into()]);
        sleep(Duration::from_millis(25)).await;
    }
}

/// Carries connections to a target. One that has met a cut stays open and carries nothing, as if its packets were lost.
struct Relay {
    address: String,
    cut: Rc<Cell<bool>>,
    accepted: Rc<Cell<u32>>,
    /// The connections that their dialler has not closed.
    open: Rc<Cell<u32>>,
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, is_lost: impl Fn() -> bool) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        if !is_lost() {
            let _ = to.write_all(&buffer[..length]).await;
        }
    }
}

fn relay(target: &End) -> Relay {
    let (listener, target) = (TcpListener::new(socket("127.0.0.1")).unwrap(), target.address.parse().unwrap());
    let address = listener.local_addr().to_string();
    let relay = Relay { address, cut: Rc::default(), accepted: Rc::default(), open: Rc::default() };
    let (cut, accepted, open) = (relay.cut.clone(), relay.accepted.clone(), relay.open.clone());
    spawn(async move {
        loop {
            let (near, far) = (listener.accept().await.0, TcpStream::connect(target).await.unwrap());
            let (cut, open, lost) = (cut.clone(), open.clone(), Cell::new(false));
            [&accepted, &open].iter().for_each(|count| count.update(|count| count + 1));
            spawn(async move {
                let is_lost = || lost.replace(lost.get() || cut.get()) || lost.get();
                let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                let back = async { (pump(from_far, to_near, is_lost).await, std::future::pending::<()>().await) };
                select(Box::pin(pump(from_near, to_far, is_lost)), Box::pin(back)).await;
                open.update(|count| count - 1);
            });
        }
    });
    relay
}

/// Takes a connection by hand and answers its hello.
async fn accept_raw(end: &End) -> (Lane, Connection) {
    let socket = end.peers.listener.accept().await.0;
    let (mut reader, mut writer) = accept_tls(socket, end.peers.settings.server.clone()).await.unwrap();
    let lane = Hello::read_start(reader.read_array::<START_BYTES>().await.unwrap()).unwrap();
    reader.read_array::<REST_BYTES>().await.unwrap();
    writer.write(&[0; 8]).await.and(writer.flush().await).unwrap();
    (lane, (reader, writer))
}

async fn dial_raw(from: &End, to: &End) -> io::Result<Connection> {
    let socket = TcpStream::connect(to.address.parse().unwrap()).await?;
    connect_tls(socket, from.peers.settings.client.clone(), "127.0.0.1").await
}

async fn say((_, writer): &mut Connection, bytes: &[u8]) {
    writer.write(bytes).await.and(writer.flush().await).unwrap();
}

/// The text of a refusal, or else the error with which the connection ends.
async fn last_word(reader: &mut TlsReader) -> String {
    loop {
        match reader.read_array().await.map(u64::from_le_bytes) {
            Ok(REFUSAL) => return String::from_utf8(reader.peek().await.unwrap().to_vec()).unwrap(),
            Ok(_) => {}
            Err(error) => return error.to_string(),
        }
    }
}

fn hello_and(frame: &[u8]) -> Vec<u8> {
    [&Hello { lane: Lane::Control, sender: 1, receipt_every: Duration::from_millis(10) }.encode(), frame].concat()
}

#[test]
fn each_lane_keeps_its_order_and_a_frame_larger_than_the_queue_passes() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let frame = |lane: u8, number: u8| vec![Bytes::from(vec![lane]), vec![number; usize::from(number) * 20].into()];
        for number in 0..100 {
            assert!(near.peers.send(&far.address, Lane::Control, frame(0, number)));
            assert!(near.peers.send(&far.address, Lane::Bulk, frame(1, number)));
        }
        let large = Bytes::from([2, 3, 5].repeat(4 * QUEUE_BYTES));
        assert!(near.peers.send(&far.address, Lane::Bulk, vec![large.clone()]));
        until(|| far.received.borrow().len() == 201).await;

        let of_lane = |lane| far.received.borrow().iter().filter(|frame| frame[0] == lane).cloned().collect::<Vec<_>>();
        for lane in [0, 1] {
            assert_eq!(of_lane(lane), (0..100).map(|number| frame(lane, number).concat()).collect::<Vec<_>>());
        }
        assert!(of_lane(2) == [large]);
    });
}

#[test]
fn a_stuck_bulk_lane_is_bounded_and_does_not_hold_up_control() {
    run(async {
        let (near, far) = (plain_end(), deaf_end(socket("127.0.0.2"), &self_signed(), NEVER));
        let part = Bytes::from(vec![0; 256 << 10]);
        near.peers.send(&far.address, Lane::Control, vec!["one".into()]);
        let (_, (mut control, _receipts)) = accept_raw(&far).await;
        near.peers.send(&far.address, Lane::Bulk, vec![part.clone()]);
        let (lane, _unread) = accept_raw(&far).await;
        assert_eq!(lane, Lane::Bulk);

        // Nothing is read, so after the kernel's buffers and the queue everything is refused, however long we go on.
        let (mut taken_bytes, mut refusals) = (0, 0);
        while refusals < 50 {
            let taken = near.peers.send(&far.address, Lane::Bulk, vec![part.clone()]);
            (taken_bytes, refusals) = if taken { (taken_bytes + part.len(), 0) } else { (taken_bytes, refusals + 1) };
            assert!(taken_bytes < 64 << 20);
            sleep(Duration::from_millis(2)).await;
        }
        assert!(near.peers.send(&far.address, Lane::Control, vec!["two".into()]));
        assert_eq!(&control.read_array().await.unwrap(), b"\x03\0\0\0one\x03\0\0\0two");
    });
}

#[test]
fn traffic_leaves_from_the_address_that_the_core_listens_on() {
    run(async {
        let near = end(socket("127.0.0.3"), &self_signed(), NEVER);
        let far = deaf_end(socket("127.0.0.2"), &self_signed(), NEVER);
        near.peers.send(&far.address, Lane::Control, vec!["hello".into()]);
        assert_eq!(far.peers.listener.accept().await.1.ip().to_string(), "127.0.0.3");
    });
}

#[test]
fn a_restarted_peer_is_reached_again_without_waiting_for_a_timeout() {
    run(async {
        let (near, port, credentials) = (plain_end(), socket("127.0.0.1"), self_signed());
        let before = end(port.try_clone().unwrap(), &credentials, NEVER);
        repeat_until_heard(&near, &before.address, &before, "before").await;
        before.peers.close().await;
        let after = end(port, &credentials, NEVER);
        repeat_until_heard(&near, &after.address, &after, "after").await;
    });
}

#[test]
fn a_split_heals_and_what_waited_too_long_is_dropped() {
    run(async {
        let [near, far] = [(); 2].map(|()| end(socket("127.0.0.1"), &self_signed(), Duration::from_millis(500)));
        let relay = relay(&far);
        repeat_until_heard(&near, &relay.address, &far, "before").await;
        relay.cut.set(true);
        near.peers.send(&relay.address, Lane::Control, vec!["lost".into()]);
        until(|| relay.open.get() == 0).await;
        assert!(near.peers.send(&relay.address, Lane::Control, vec!["stale".into()]));
        until(|| near.peers.links[Lane::Control as usize].borrow()[&relay.address].is_empty()).await;
        relay.cut.set(false);
        repeat_until_heard(&near, &relay.address, &far, "after").await;
        assert!(far.received.borrow().iter().all(|frame| frame == "before" || frame == "after"));
    });
}

#[test]
fn a_connection_that_goes_unanswered_is_replaced_without_waiting_for_its_timeout() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let relay = relay(&far);
        repeat_until_heard(&near, &relay.address, &far, "before").await;
        let accepted = relay.accepted.get();
        relay.cut.set(true);
        near.peers.send(&relay.address, Lane::Control, vec!["lost".into()]);
        until(|| relay.accepted.get() > accepted).await;
        relay.cut.set(false);
        repeat_until_heard(&near, &relay.address, &far, "after").await;
    });
}

#[test]
fn a_connection_stays_while_it_is_answered_and_while_it_is_idle() {
    run(async {
        let patience = Duration::from_millis(400);
        let [near, far] = [(); 2].map(|()| end(socket("127.0.0.1"), &self_signed(), patience));
        let relay = relay(&far);
        repeat_until_heard(&near, &relay.address, &far, "first").await;
        let accepted = relay.accepted.get();
        for pause in [patience / 8; 16].into_iter().chain([patience * 2]) {
            near.peers.send(&relay.address, Lane::Control, vec!["more".into()]);
            sleep(pause).await;
        }
        repeat_until_heard(&near, &relay.address, &far, "last").await;
        assert_eq!(relay.accepted.get(), accepted);
    });
}

#[test]
fn a_newer_version_is_refused_with_the_reason() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let mut connection = dial_raw(&near, &far).await.unwrap();
        say(&mut connection, b"WLPR\x03\0\0").await;
        assert!(last_word(&mut connection.0).await.contains("version 3 is not spoken"));
    });
}

#[test]
fn an_older_connection_delivers_nothing_after_a_newer_one_has() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let (mut old, mut late) = (dial_raw(&near, &far).await.unwrap(), dial_raw(&near, &far).await.unwrap());
        say(&mut old, &hello_and(b"\x03\0\0\0ol")).await;
        old.0.read_array::<8>().await.unwrap();
        let mut new = dial_raw(&near, &far).await.unwrap();
        say(&mut new, &hello_and(b"\x03\0\0\0new")).await;
        until(|| !far.received.borrow().is_empty()).await;
        say(&mut old, b"d").await;
        last_word(&mut old.0).await;
        say(&mut late, &hello_and(b"\x04\0\0\0late")).await;
        assert!(last_word(&mut late.0).await.contains("a newer connection"));
        assert_eq!(*far.received.borrow(), ["new"]);
    });
}

/// Credentials for 127.0.0.1 from a new authority.
fn from_new_authority(directory: &Path) -> Credentials {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let issuer = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate =
        rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
    let [certificate_file, key_file, ca] = [("c", certificate.pem()), ("k", key.serialize_pem()), ("ca", issuer.pem())]
        .map(|(name, text)| std::fs::write(directory.join(name), text).map(|()| directory.join(name)).unwrap());
    Credentials::from_files(&TlsTable { certificate_file, key_file, peer_ca_file: Some(ca), client_ca_file: None })
        .unwrap()
}

#[test]
fn with_an_authority_only_its_nodes_are_heard_or_spoken_to() {
    run(async {
        let credentials = from_new_authority(tempfile::tempdir().unwrap().path());
        let [member, other] = [(); 2].map(|()| end(socket("127.0.0.1"), &credentials, NEVER));
        let stranger = plain_end();
        assert!(dial_raw(&member, &stranger).await.err().unwrap().to_string().contains("certificate"));
        // A TLS 1.3 client is done before the server has judged its certificate.
        let mut connection = dial_raw(&stranger, &member).await.unwrap();
        say(&mut connection, &hello_and(b"\x01\0\0\0x")).await;
        let refusal = last_word(&mut connection.0).await;
        assert!(refusal.contains("received fatal alert"), "{refusal}");
        repeat_until_heard(&other, &member.address, &member, "member").await;
        assert!(member.received.borrow().iter().all(|frame| frame == "member"));
    });
}

#[test]
fn callers_that_say_nothing_hold_few_handshakes_and_keep_no_peer_out() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let mut silent = Vec::new();
        for _ in 0..inbound::MAX_HANDSHAKES {
            silent.push(TcpStream::connect(far.address.parse().unwrap()).await.unwrap());
        }
        repeat_until_heard(&near, &far.address, &far, "through").await;
        let ended = timeout(Duration::from_secs(1), silent[0].read(&mut [0])).await;
        assert_eq!(ended.map(Result::unwrap), Some(0), "the oldest has made way");
    });
}
