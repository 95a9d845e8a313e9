use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::AsyncReadExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use weirline_io::{HyperTimer, Stream, TcpListener, TcpStream, bind_tcp, resolve, spawn};

use crate::{DEADLINE, any_port, on_core, tls_pair};

/// Serves HTTP that echoes each body, and returns its address.
fn echo_server(tls: Option<Arc<rustls::ServerConfig>>, header_timeout: Duration) -> std::net::SocketAddr {
    let listener = TcpListener::new(bind_tcp(any_port(), 1).unwrap().remove(0)).unwrap();
    let address = listener.local_addr();
    spawn(async move {
        let stream = Stream::accept(listener.accept().await.0, tls).await.unwrap();
        let echo = hyper::service::service_fn(|request: Request<Incoming>| async {
            Ok::<_, Infallible>(Response::new(Full::new(request.into_body().collect().await.unwrap().to_bytes())))
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        let _ = server.timer(HyperTimer).header_read_timeout(header_timeout).serve_connection(stream, echo).await;
    });
    address
}

/// The body is larger than the socket buffers, so that both sides have to wait for room.
async fn assert_echoes(stream: Stream) {
    let (mut client, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    spawn(async { drop(connection.await) });
    let body = Bytes::from((0..=250u8).collect::<Vec<_>>().repeat(48 << 10));
    let response = client.send_request(Request::post("/").body(Full::new(body.clone())).unwrap()).await.unwrap();
    assert!(response.into_body().collect().await.unwrap().to_bytes() == body);
}

#[test]
fn hyper_carries_a_large_body_both_ways() {
    on_core(async {
        assert_echoes(Stream::plain(TcpStream::connect(echo_server(None, DEADLINE)).await.unwrap())).await
    });
}

#[test]
fn hyper_carries_a_large_body_both_ways_over_tls() {
    let (server, client) = tls_pair();
    on_core(async {
        let tcp = TcpStream::connect(echo_server(Some(Arc::new(server)), DEADLINE)).await.unwrap();
        let stream = Stream::connect_tls(tcp, Arc::new(client), "localhost").await.unwrap();
        assert_eq!(stream.peer_certificates().map(<[_]>::len), Some(1));
        assert_echoes(stream).await;
    });
}

#[test]
fn hyper_s_timer_closes_a_silent_connection() {
    on_core(async {
        let mut tcp = TcpStream::connect(echo_server(None, Duration::from_millis(20))).await.unwrap();
        assert_eq!(tcp.read(&mut [0; 16]).await.unwrap(), 0);
    });
}

#[test]
fn a_refused_connection_is_an_error() {
    // Bound but not listening, so that the port is ours and refuses.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&any_port().into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let error = on_core(async { TcpStream::connect(address).await.err() });
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn every_listener_of_a_port_gets_connections() {
    let listeners = bind_tcp(any_port(), 2).unwrap();
    let address = listeners[0].local_addr().unwrap();
    let _clients: Vec<_> = (0..64).map(|_| std::net::TcpStream::connect(address).unwrap()).collect();
    on_core(async {
        for listener in listeners {
            assert!(TcpListener::new(listener).unwrap().accept().await.1.ip().is_loopback());
        }
    });
}

#[test]
fn names_and_literal_addresses_resolve() {
    on_core(async {
        let local = resolve("localhost", 80).await.unwrap();
        assert!(!local.is_empty() && local.iter().all(|address| address.ip().is_loopback() && address.port() == 80));
        assert_eq!(resolve("[::1]", 80).await.unwrap(), ["[::1]:80".parse().unwrap()]);
    });
}
