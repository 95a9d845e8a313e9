//! The records that we frame ourselves, against those of rustls.

use std::io::ErrorKind;
use std::sync::Arc;

use futures_rustls::{TlsAcceptor, TlsConnector};
use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use rustls::crypto::CipherSuiteCommon;
use rustls::{ClientConfig, ServerConfig, SupportedCipherSuite, Tls13CipherSuite};
use weirline_io::{TcpListener, TcpStream, TlsReader, TlsWriter, accept_tls, bind_tcp, connect_tls, crypto_provider};

use crate::{any_port, on_core, tls_pair_with};

const RECORDS_FOR_A_KEY: u64 = 5;

/// With the suite at `index` alone, and keys that wear out within a few records.
fn configs(index: usize) -> (Arc<ServerConfig>, Arc<ClientConfig>) {
    let mut provider = Arc::unwrap_or_clone(crypto_provider());
    let suite = provider.cipher_suites.iter().filter_map(|suite| suite.tls13()).nth(index).unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: RECORDS_FOR_A_KEY, ..suite.common };
    let suite = Box::leak(Box::new(Tls13CipherSuite { common, ..*suite }));
    provider.cipher_suites = vec![SupportedCipherSuite::Tls13(suite)];
    let (mut server, mut client) = tls_pair_with(provider.into());
    (server.enable_secret_extraction, client.enable_secret_extraction, server.send_tls13_tickets) = (true, true, 0);
    (server.into(), client.into())
}

async fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::new(bind_tcp(any_port(), 1).unwrap().remove(0)).unwrap();
    let dialled = TcpStream::connect(listener.local_addr()).await.unwrap();
    (listener.accept().await.0, dialled)
}

async fn echo((mut reader, mut writer): (TlsReader, TlsWriter)) {
    while let Ok(bytes) = reader.peek().await {
        let length = bytes.len();
        writer.write(bytes).await.unwrap();
        writer.flush().await.unwrap();
        reader.consume(length);
    }
}

async fn assert_echoes(stream: futures_rustls::TlsStream<TcpStream>) {
    let sent = (0..=250u8).collect::<Vec<_>>().repeat(4 << 10);
    let ((mut reader, mut writer), mut received) = (stream.split(), vec![0; sent.len()]);
    let send = async { writer.write_all(&sent).await.and(writer.flush().await).unwrap() };
    join(send, reader.read_exact(&mut received)).await.1.unwrap();
    assert!(received == sent);
}

#[test]
fn rustls_reads_our_records_and_we_read_its_with_every_cipher_and_through_changes_of_key() {
    for (server, client) in [0, 1, 2].map(configs) {
        on_core(async {
            let (accepted, dialled) = sockets().await;
            let ours = async { echo(accept_tls(accepted, server.clone()).await.unwrap()).await };
            let theirs = TlsConnector::from(client.clone()).connect("localhost".try_into().unwrap(), dialled);
            join(ours, async { assert_echoes(theirs.await.unwrap().into()).await }).await;

            let (accepted, dialled) = sockets().await;
            let ours = async { echo(connect_tls(dialled, client, "localhost").await.unwrap()).await };
            let theirs = TlsAcceptor::from(server).accept(accepted);
            join(ours, async { assert_echoes(theirs.await.unwrap().into()).await }).await;
        });
    }
}

/// Our end, and the socket under the other end, whose handshake is done.
async fn with_bare_other_end() -> ((TlsReader, TlsWriter), TcpStream, rustls::ClientConnection) {
    let ((server, client), (accepted, dialled)) = (configs(0), sockets().await);
    let theirs = TlsConnector::from(client).connect("localhost".try_into().unwrap(), dialled);
    let (ours, theirs) = join(accept_tls(accepted, server), theirs).await;
    let (socket, session) = theirs.unwrap().into_inner();
    (ours.unwrap(), socket, session)
}

#[test]
fn a_key_seals_no_more_records_than_its_cipher_allows() {
    on_core(async {
        let ((reader, mut writer), mut socket, _) = with_bare_other_end().await;
        for _ in 0..2 * RECORDS_FOR_A_KEY {
            writer.write(b"x").await.and(writer.flush().await).unwrap();
        }
        drop((reader, writer));
        let (mut header, mut lengths) = ([0; 5], Vec::new());
        while socket.read_exact(&mut header).await.is_ok() {
            socket.read_exact(&mut vec![0; header[4].into()]).await.unwrap();
            lengths.push(header[4] - 17);
        }
        // The records of five bytes announce a key.
        assert_eq!(lengths, [1, 1, 1, 1, 5, 1, 1, 1, 1, 5, 1, 1]);
    });
}

#[test]
fn a_record_that_is_changed_or_repeated_gives_no_byte() {
    for changed in [Some(0), Some(2), Some(6), Some(25), None] {
        on_core(async {
            let ((mut reader, _writer), mut socket, mut session) = with_bare_other_end().await;
            let mut record = Vec::new();
            std::io::Write::write_all(&mut session.writer(), b"word").unwrap();
            session.write_tls(&mut record).unwrap();
            if let Some(position) = changed {
                record[position] ^= 1;
            } else {
                socket.write_all(&record).await.unwrap();
                assert_eq!(&reader.read_array().await.unwrap(), b"word");
            }
            socket.write_all(&record).await.unwrap();
            assert_eq!(reader.peek().await.unwrap_err().kind(), ErrorKind::InvalidData);
        });
    }
}

#[test]
fn another_protocol_is_refused_at_its_first_bytes() {
    on_core(async {
        let (accepted, mut dialled) = sockets().await;
        dialled.write_all(b"GET / HTTP/1.1\r\n").await.unwrap();
        let error = accept_tls(accepted, configs(0).0).await.err().unwrap();
        assert_eq!(error.to_string(), "it does not speak TLS");
    });
}

#[test]
fn our_cipher_and_the_built_in_one_open_each_other_s_records() {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let server = ServerConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions().unwrap();
    let server = server.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap();
    let mut built_in = rustls::crypto::aws_lc_rs::default_provider();
    built_in.cipher_suites.retain(|suite| suite.suite() == crypto_provider().cipher_suites[0].suite());
    let client = ClientConfig::builder_with_provider(built_in.into()).with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots).with_no_client_auth();
    on_core(async {
        let (accepted, dialled) = sockets().await;
        weirline_io::spawn(async move {
            let (mut stream, mut bytes) =
                (TlsAcceptor::from(Arc::new(server)).accept(accepted).await.unwrap(), [0; 20_000]);
            while let Ok(count @ 1..) = stream.read(&mut bytes).await {
                stream.write_all(&bytes[..count]).await.and(stream.flush().await).unwrap();
            }
        });
        let connected = TlsConnector::from(Arc::new(client)).connect("localhost".try_into().unwrap(), dialled).await;
        assert_echoes(connected.unwrap().into()).await;
    });
}
