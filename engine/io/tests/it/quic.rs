use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use weirline_io::{QuicSettings, bind_udp, sleep, spawn_core};
use weirline_transport::{
    Admission, ClientConfig, Connection, ConnectionError, ConnectionStats, Endpoint, Mtu, RecvStream, StreamError,
};
use weirline_wire::Source;

use crate::{DEADLINE, any_port, on_core, tls_pair};

struct Server {
    endpoint: Endpoint,
    address: SocketAddr,
    settings: QuicSettings,
    trust: ClientConfig,
}

impl Server {
    fn start(settings: QuicSettings) -> Server {
        Server::on(bind_udp(any_port()).unwrap(), settings)
    }

    fn on(socket: UdpSocket, settings: QuicSettings) -> Server {
        let ((server_tls, client_tls), address) = (tls_pair(), socket.local_addr().unwrap());
        let endpoint = settings.endpoint(socket, Some(settings.server_config(server_tls).unwrap())).unwrap();
        Server { endpoint, address, trust: settings.client_config(client_tls).unwrap(), settings }
    }

    fn dial(&self) -> Connection {
        dial(&self.settings, self.trust.clone(), self.address)
    }

    async fn accept(&self, admission: Admission) -> Connection {
        loop {
            if let Some(connection) = self.endpoint.accept(|| admission).await {
                return connection;
            }
        }
    }

    /// The client's end of a new connection, and the server's.
    async fn connect(&self) -> (Connection, Connection) {
        let (near, far) = (self.dial(), self.accept(Admission::Accept).await);
        assert_eq!(join(near.established(), far.established()).await, (Ok(()), Ok(())));
        (near, far)
    }
}

fn dial(settings: &QuicSettings, trust: ClientConfig, address: SocketAddr) -> Connection {
    let settings = QuicSettings { reset_secret: None, ..settings.clone() };
    settings.endpoint(bind_udp(any_port()).unwrap(), None).unwrap().connect(trust, address, "localhost").unwrap()
}

async fn read_to_end(stream: &mut RecvStream) -> Result<Vec<u8>, StreamError> {
    let (mut chunks, mut whole) = ([const { Bytes::new() }; 64], Vec::new());
    while let Some(count) = stream.read(&mut chunks).await? {
        chunks[..count].iter().for_each(|chunk| whole.extend_from_slice(chunk));
    }
    Ok(whole)
}

async fn transfer(from: &Connection, to: &Connection, bytes: usize) {
    let data = Bytes::from((0..=250u8).collect::<Vec<_>>().repeat(bytes / 251));
    let send = async { from.open_stream().await.unwrap().0.write(&mut [data.clone()]).await.unwrap() };
    let receive = async { read_to_end(&mut to.accept_stream().await.unwrap().1).await.unwrap() };
    assert!(join(send, receive).await.1 == data);
}

/// Sends until path discovery has reached the MTU, then once more, and returns the sender's statistics.
async fn transfer_at(mtu: u16) -> ConnectionStats {
    let server = Server::start(QuicSettings { mtu, ..QuicSettings::default() });
    let (near, far) = server.connect().await;
    while near.stats().path.current_mtu < mtu - 4 {
        sleep(Duration::from_millis(5)).await;
    }
    transfer(&near, &far, 12 << 20).await;
    near.stats()
}

#[test]
fn a_transfer_fills_ethernet_frames_and_the_largest_sends() {
    let stats = on_core(transfer_at(Mtu::ETHERNET));
    assert_eq!(stats.path.current_mtu, 1452);
    assert!(stats.udp_tx.datagrams > 10 * stats.udp_tx.ios, "{:?}", stats.udp_tx);
}

#[test]
fn jumbo_datagrams_are_sent_in_sizes_that_the_kernel_takes() {
    for mtu in [Mtu::DEFAULT, 65_000] {
        let stats = on_core(transfer_at(mtu));
        assert_eq!(stats.path.black_holes_detected, 0, "at MTU {mtu}");
    }
}

#[test]
fn the_route_to_loopback_carries_jumbo_datagrams() {
    let towards_loopback = |mtu| Mtu(mtu).towards(([127, 0, 0, 1], 9).into()).0;
    assert_eq!([1200, Mtu::DEFAULT].map(towards_loopback), [1200, Mtu::DEFAULT]);
}

#[test]
fn many_senders_get_through_a_small_socket_buffer() {
    on_core(async {
        let socket = UdpSocket::bind(any_port()).unwrap();
        socket2::SockRef::from(&socket).set_recv_buffer_size(64 << 10).unwrap();
        let (server, mut pairs) = (Server::on(socket, QuicSettings::default()), Vec::new());
        for _ in 0..40 {
            pairs.push(server.connect().await);
        }
        join_all(pairs.iter().map(|(near, far)| transfer(near, far, 300_000))).await;
    });
}

#[test]
fn a_caller_is_refused_or_must_prove_its_address() {
    on_core(async {
        let server = Server::start(QuicSettings::default());
        let refused = server.dial();
        assert!(server.endpoint.accept(|| Admission::Refuse).await.is_none());
        assert!(matches!(refused.established().await, Err(ConnectionError::ConnectionClosed(_))));

        let server = Server::start(QuicSettings::default());
        let proving = server.dial();
        assert!(server.endpoint.accept(|| Admission::Validate).await.is_none());
        let _far = server.accept(Admission::Validate).await;
        assert_eq!(proving.established().await, Ok(()));
    });
}

#[test]
fn what_arrived_before_a_close_is_read_and_then_the_reason() {
    on_core(async {
        let server = Server::start(QuicSettings::default());
        let (near, far) = server.connect().await;
        let (mut finished, mut open) = (near.open_stream().await.unwrap(), near.open_stream().await.unwrap());
        open.0.write(&mut ["cut".into()]).await.unwrap();
        finished.0.write(&mut ["last".into(), Bytes::new(), " words".into()]).await.unwrap();
        finished.0.finish();
        finished.0.arrived().await;
        near.close(7, b"enough");

        let ConnectionError::ApplicationClosed(close) = far.closed().await else { panic!("it was closed on purpose") };
        assert_eq!((close.error_code, &close.reason[..]), (7u8.into(), &b"enough"[..]));
        assert_eq!(read_to_end(&mut far.accept_stream().await.unwrap().1).await.unwrap(), b"last words");
        let cut = read_to_end(&mut far.accept_stream().await.unwrap().1).await;
        assert_eq!(cut, Err(ConnectionError::ApplicationClosed(close).into()));
        assert_eq!(open.0.write(&mut ["more".into()]).await, Err(ConnectionError::LocallyClosed.into()));
    });
}

#[test]
fn a_writer_that_waits_learns_that_the_reader_has_gone() {
    on_core(async {
        let server = Server::start(QuicSettings::default());
        let (near, far) = server.connect().await;
        let (mut send, _receive) = near.open_stream().await.unwrap();
        let mut chunks = [Bytes::from(vec![0; 20 << 20])];
        let (written, ()) = join(send.write(&mut chunks), async { drop(far.accept_stream().await) }).await;
        assert_eq!(written, Err(StreamError::Stopped(0u8.into())));
    });
}

#[test]
fn a_close_arrives_from_behind_a_full_congestion_window() {
    on_core(async {
        let server = Server::start(QuicSettings::default());
        let (near, far) = server.connect().await;
        let (mut send, _receive) = near.open_stream().await.unwrap();
        send.write(&mut [Bytes::from(vec![0; 4 << 20])]).await.unwrap();
        let _arriving = far.accept_stream().await.unwrap();
        near.close(7, b"");
        assert!(matches!(far.closed().await, ConnectionError::ApplicationClosed(_)));
    });
}

#[test]
fn a_connection_closes_with_its_last_handle() {
    on_core(async {
        let server = Server::start(QuicSettings::default());
        let (near, far) = server.connect().await;
        let stream = near.open_stream().await.unwrap();
        transfer(&far, &near, 1000).await;
        drop(near);
        assert_eq!(far.close_reason(), None);
        drop(stream);
        assert!(matches!(far.closed().await, ConnectionError::ApplicationClosed(_)));
        server.endpoint.close(0, b"").await;
    });
}

/// Runs a server on a core that ends without a word to its client, as in a crash. Gives that client's connection.
async fn outlive_a_server(settings: &QuicSettings, socket: UdpSocket) -> Connection {
    let ((started, server), (crash, crashed)) = (std::sync::mpsc::channel(), futures_channel::oneshot::channel());
    let own = settings.clone();
    let core = spawn_core("server".into(), None, move || async move {
        let server = Server::on(socket, own);
        started.send((server.trust.clone(), server.address)).unwrap();
        let far = server.accept(Admission::Accept).await;
        let _stream = far.accept_stream().await;
        crashed.await.unwrap();
        std::mem::forget((far, _stream));
    });
    let (trust, address) = server.recv().unwrap();
    let near = dial(settings, trust, address);
    near.established().await.unwrap();
    let (mut send, _receive) = near.open_stream().await.unwrap();
    send.write(&mut ["hello".into()]).await.unwrap();
    send.finish();
    send.arrived().await;
    crash.send(()).unwrap();
    core.unwrap().join().unwrap();
    near
}

#[test]
fn a_restarted_endpoint_with_the_same_secret_resets_old_connections() {
    on_core(async {
        let settings = QuicSettings { reset_secret: Some([7; 32]), idle_timeout: DEADLINE * 4, ..Default::default() };
        let socket = bind_udp(any_port()).unwrap();
        let near = outlive_a_server(&settings, socket.try_clone().unwrap()).await;
        let _restarted = settings.endpoint(socket, None).unwrap();
        let (mut stream, _receive) = near.open_stream().await.unwrap();
        while stream.write(&mut [vec![0; 100].into()]).await.is_ok() {
            sleep(Duration::from_millis(25)).await;
        }
        assert_eq!(near.closed().await, ConnectionError::Reset);
    });
}
