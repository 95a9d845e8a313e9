use std::cell::Cell;
use std::future::Future;
use std::net::SocketAddr;
use std::path::Path;

use weirline_io::bind_udp;

use super::*;
use crate::config::TlsTable;
use crate::tls::Credentials;

const DEADLINE: Duration = Duration::from_secs(60);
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

fn socket(ip: &str) -> UdpSocket {
    bind_udp(SocketAddr::new(ip.parse().unwrap(), 0)).unwrap()
}

fn self_signed() -> Credentials {
    Credentials::self_signed(tempfile::tempdir().unwrap().path()).unwrap()
}

/// An end that does not read yet.
fn deaf_end(socket: UdpSocket, credentials: &Credentials, idle_timeout: Duration) -> End {
    let quic = QuicSettings { idle_timeout, reset_secret: Some(credentials.secret("test")), ..QuicSettings::default() };
    let (server, client) = (credentials.peer_server(), credentials.peer_client());
    let address = socket.local_addr().unwrap().to_string();
    let peers = Peers::new(socket, PeerSettings { quic, queue_bytes: QUEUE_BYTES, server, client }).unwrap();
    End { peers, address, received: Rc::default() }
}

fn end(socket: UdpSocket, credentials: &Credentials, idle_timeout: Duration) -> End {
    let end = deaf_end(socket, credentials, idle_timeout);
    let received = end.received.clone();
    end.peers.listen(move |frame| received.borrow_mut().push(frame));
    end
}

fn plain_end() -> End {
    end(socket("127.0.0.1"), &self_signed(), DEADLINE * 2)
}

/// Sends `word` again and again, as heartbeats do, until it arrives.
async fn repeat_until_heard(from: &End, address: &str, to: &End, word: &'static str) {
    while !to.received.borrow().contains(&word.into()) {
        from.peers.send(address, Lane::Control, vec![word.into()]);
        sleep(Duration::from_millis(25)).await;
    }
}

/// Carries datagrams between `target` and whoever else writes to it, unless it is cut.
struct Relay {
    address: String,
    cut: Rc<Cell<bool>>,
    target: Rc<Cell<SocketAddr>>,
}

fn relay(caller: &End, target: &End) -> Relay {
    let socket = socket("127.0.0.1");
    socket.set_nonblocking(true).unwrap();
    let (address, caller) = (socket.local_addr().unwrap().to_string(), caller.address.parse().unwrap());
    let relay = Relay { address, cut: Rc::default(), target: Rc::new(Cell::new(target.address.parse().unwrap())) };
    let (cut, target) = (relay.cut.clone(), relay.target.clone());
    weirline_io::spawn(async move {
        let mut datagram = [0; 2048];
        loop {
            match socket.recv_from(&mut datagram) {
                Ok(_) if cut.get() => {}
                Ok((length, from)) if from == caller => drop(socket.send_to(&datagram[..length], target.get())),
                Ok((length, from)) if from == target.get() => drop(socket.send_to(&datagram[..length], caller)),
                _ => sleep(Duration::from_millis(1)).await,
            }
        }
    });
    relay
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
        let large = Bytes::from(vec![2; 3 * QUEUE_BYTES]);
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
        let (near, far) = (plain_end(), deaf_end(socket("127.0.0.2"), &self_signed(), DEADLINE * 2));
        let part = Bytes::from(vec![0; 256 << 10]);
        near.peers.send(&far.address, Lane::Bulk, vec![part.clone()]);
        let connection = far.peers.endpoint.accept().await.unwrap().await.unwrap();
        let mut streams = [connection.accept_uni().await.unwrap(), connection.accept_uni().await.unwrap()];

        // Nothing is read, so after the window and the queue everything is refused, however long we go on.
        let (mut taken_bytes, mut refusals) = (0, 0);
        while refusals < 50 {
            let taken = near.peers.send(&far.address, Lane::Bulk, vec![part.clone()]);
            (taken_bytes, refusals) = if taken { (taken_bytes + part.len(), 0) } else { (taken_bytes, refusals + 1) };
            assert!(taken_bytes < QuicSettings::default().stream_window_bytes as usize + 4 * QUEUE_BYTES);
            sleep(Duration::from_millis(2)).await;
        }
        assert!(near.peers.send(&far.address, Lane::Control, vec!["ping".into()]));
        let mut control = [0; frame::HELLO_BYTES + 8];
        streams[0].read_exact(&mut control).await.unwrap();
        assert_eq!(&control, b"WLPR\x02\0\0\x04\0\0\0ping");
    });
}

#[test]
fn traffic_leaves_from_the_address_that_the_core_listens_on() {
    run(async {
        let near = end(socket("127.0.0.3"), &self_signed(), DEADLINE);
        let far = deaf_end(socket("127.0.0.2"), &self_signed(), DEADLINE);
        near.peers.send(&far.address, Lane::Control, vec!["hello".into()]);
        assert_eq!(far.peers.endpoint.accept().await.unwrap().remote_address().to_string(), near.address);
    });
}

#[test]
fn a_restarted_peer_is_reached_again_without_waiting_for_a_timeout() {
    run(async {
        let (near, credentials) = (plain_end(), self_signed());
        let [before, after] = [(); 2].map(|()| end(socket("127.0.0.1"), &credentials, DEADLINE * 2));
        let relay = relay(&near, &before);
        repeat_until_heard(&near, &relay.address, &before, "before").await;
        relay.target.set(after.address.parse().unwrap());
        repeat_until_heard(&near, &relay.address, &after, "after").await;
    });
}

#[test]
fn a_split_heals_and_what_waited_too_long_is_dropped() {
    run(async {
        let idle_timeout = Duration::from_millis(500);
        let [near, far] = [(); 2].map(|()| end(socket("127.0.0.1"), &self_signed(), idle_timeout));
        let relay = relay(&near, &far);
        repeat_until_heard(&near, &relay.address, &far, "before").await;
        relay.cut.set(true);
        until(|| near.peers.endpoint.open_connections() == 0).await;
        assert!(near.peers.send(&relay.address, Lane::Control, vec!["stale".into()]));
        until(|| near.peers.links.borrow()[&relay.address].is_empty()).await;
        relay.cut.set(false);
        repeat_until_heard(&near, &relay.address, &far, "after").await;
        assert!(!far.received.borrow().contains(&"stale".into()));
    });
}

#[test]
fn a_connection_that_goes_unanswered_is_replaced_without_waiting_for_its_timeout() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let relay = relay(&near, &far);
        repeat_until_heard(&near, &relay.address, &far, "before").await;
        // The old connection stays cut: the peer at its end hears nothing more.
        let behind = plain_end();
        relay.cut.set(true);
        while near.peers.endpoint.open_connections() < 2 {
            near.peers.send(&relay.address, Lane::Control, vec!["lost".into()]);
            sleep(Duration::from_millis(25)).await;
        }
        relay.target.set(behind.address.parse().unwrap());
        relay.cut.set(false);
        repeat_until_heard(&near, &relay.address, &behind, "after").await;
    });
}

/// A connection made by hand, with `bytes` written to a stream of it.
async fn write_raw(
    from: &End,
    to: &End,
    bytes: &[u8],
) -> Result<(quinn::Connection, quinn::SendStream), quinn::ConnectionError> {
    let connection = from.peers.endpoint.connect(to.address.parse().unwrap(), "127.0.0.1").unwrap().await?;
    let mut stream = connection.open_uni().await?;
    let _ = stream.write_all(bytes).await;
    Ok((connection, stream))
}

#[test]
fn a_newer_version_is_refused_with_the_reason() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let (connection, _stream) = write_raw(&near, &far, b"WLPR\x03\0\0\x01\0\0\0x").await.unwrap();
        assert!(connection.closed().await.to_string().contains("version 3 is not spoken"));
        assert!(far.received.borrow().is_empty());
    });
}

#[test]
fn an_older_connection_delivers_nothing_after_a_newer_one_has() {
    run(async {
        let (near, far) = (plain_end(), plain_end());
        let (old, mut old_stream) = write_raw(&near, &far, &frame::hello(Lane::Control)).await.unwrap();
        let _new = write_raw(&near, &far, b"WLPR\x02\0\0\x03\0\0\0new").await.unwrap();
        until(|| !far.received.borrow().is_empty()).await;
        old_stream.write_all(b"\x03\0\0\0old").await.unwrap();
        assert!(old.closed().await.to_string().contains("replaced"));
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
        let [member, other] = [(); 2].map(|()| end(socket("127.0.0.1"), &credentials, DEADLINE));
        let stranger = plain_end();
        let frame = b"WLPR\x02\0\0\x01\0\0\0x";
        assert!(write_raw(&member, &stranger, frame).await.unwrap_err().to_string().contains("certificate"));
        // A TLS 1.3 client is done before the server has judged its certificate.
        if let Ok((connection, _stream)) = write_raw(&stranger, &member, frame).await {
            assert!(connection.closed().await.to_string().contains("certificate"));
        }
        repeat_until_heard(&other, &member.address, &member, "member").await;
        assert!(member.received.borrow().iter().all(|frame| frame == "member"));
    });
}

#[test]
fn senders_that_hear_no_answer_hold_few_handshakes_and_keep_no_peer_out() {
    const RETRY_PACKET: u8 = 0b1011_0000;
    run(async {
        let (deaf, near, far, one_way) = (plain_end(), plain_end(), plain_end(), socket("127.0.0.1"));
        one_way.set_nonblocking(true).unwrap();
        let (entrance, target) = (one_way.local_addr().unwrap(), far.address.parse::<SocketAddr>().unwrap());
        let dial = |_| deaf.peers.endpoint.connect(entrance, "node").unwrap();
        let _dialled: Vec<_> = (0..inbound::UNPROVEN_HANDSHAKES + 16).map(dial).collect();
        let mut datagram = [0; 2048];
        loop {
            match one_way.recv_from(&mut datagram) {
                Ok((length, from)) if from != target => drop(one_way.send_to(&datagram[..length], target)),
                Ok(_) if datagram[0] & RETRY_PACKET == RETRY_PACKET => break,
                Ok(_) => {}
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
            assert!(far.peers.endpoint.open_connections() <= inbound::UNPROVEN_HANDSHAKES);
        }
        repeat_until_heard(&near, &far.address, &far, "through").await;
    });
}
