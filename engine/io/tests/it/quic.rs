use std::time::Duration;

use quinn::{Connection, ConnectionError, Endpoint};
use weirline_io::{Queue, QuicSettings, bind_udp, sleep};

use crate::{DEADLINE, any_port, on_core, tls_pair};

/// A client's endpoint, and both ends of its connection to a new server.
async fn connect(settings: &QuicSettings) -> (Endpoint, Connection, Connection) {
    let (server_tls, client_tls) = tls_pair();
    let config = settings.server_config(server_tls).unwrap();
    let server = settings.endpoint(bind_udp(any_port()).unwrap(), Some(config), Queue::Data).unwrap();
    let client_settings = QuicSettings { reset_secret: None, ..settings.clone() };
    let client = client_settings.endpoint(bind_udp(any_port()).unwrap(), None, Queue::Data).unwrap();
    let config = settings.client_config(client_tls).unwrap();
    let connecting = client.connect_with(config, server.local_addr().unwrap(), "localhost").unwrap();
    let (near, far) = futures_util::future::join(connecting, async { server.accept().await.unwrap().await }).await;
    (server, near.unwrap(), far.unwrap())
}

/// Sends until path discovery has reached the MTU, then once more, and returns the sender's statistics.
async fn transfer(mtu: u16) -> quinn::ConnectionStats {
    let (_server, near, far) = connect(&QuicSettings { mtu, ..QuicSettings::default() }).await;
    while near.stats().path.current_mtu < mtu - 4 {
        sleep(Duration::from_millis(5)).await;
    }
    let data = (0..=250u8).collect::<Vec<_>>().repeat(16 << 10);
    let send = async {
        let mut stream = near.open_uni().await.unwrap();
        stream.write_all(&data).await.unwrap();
        stream.finish().unwrap();
    };
    let receive = async { far.accept_uni().await.unwrap().read_to_end(data.len()).await.unwrap() };
    assert!(futures_util::future::join(send, receive).await.1 == data);
    near.stats()
}

#[test]
fn a_transfer_uses_the_default_mtu_and_segmentation_offload() {
    let stats = on_core(transfer(1452));
    assert_eq!(stats.path.current_mtu, 1452);
    assert!(stats.udp_tx.datagrams > 2 * stats.udp_tx.ios, "{:?}", stats.udp_tx);
}

#[test]
fn jumbo_datagrams_are_sent_in_sizes_that_the_kernel_takes() {
    for mtu in [8952, 65_000] {
        let stats = on_core(transfer(mtu));
        assert_eq!(stats.path.black_holes_detected, 0, "at MTU {mtu}");
    }
}

#[test]
fn a_restarted_endpoint_with_the_same_secret_resets_old_connections() {
    on_core(async {
        let settings = QuicSettings { reset_secret: Some([7; 32]), idle_timeout: DEADLINE * 4, ..Default::default() };
        let (server, near, _far) = connect(&settings).await;
        // Moving to another socket frees the port without a word to the client, as a crash does.
        let address = server.local_addr().unwrap();
        server.set_server_config(None);
        let hidden = std::net::UdpSocket::bind(any_port()).unwrap();
        server.rebind(hidden.try_clone().unwrap()).unwrap();
        server.rebind(hidden).unwrap();
        sleep(Duration::from_millis(1)).await;

        let _restarted = settings.endpoint(bind_udp(address).unwrap(), None, Queue::Data).unwrap();
        let mut stream = near.open_uni().await.unwrap();
        while stream.write_all(&[0; 100]).await.is_ok() {
            sleep(Duration::from_millis(25)).await;
        }
        assert_eq!(near.closed().await, ConnectionError::Reset);
    });
}
