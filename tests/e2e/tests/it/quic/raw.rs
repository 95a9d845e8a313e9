//! A client that sends whatever bytes a test gives it, to the test's own node.

use std::sync::Arc;

use bytes::Bytes;
use quinn::{Connection, ConnectionError, Endpoint, RecvStream, SendStream};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use weirline_e2e::Node;
use weirline_record::{PartitionId, TopicId};
use weirline_wire::{ClientFrame, Code, Header, Outbox, ServerFrame};

pub fn encode(frame: &ClientFrame) -> Vec<u8> {
    let mut outbox = Outbox::default();
    frame.encode(&mut outbox);
    outbox.take().concat()
}

pub fn hello() -> Vec<u8> {
    encode(&ClientFrame::Hello { token: None, tenant: None })
}

pub fn publish_frame(topic: TopicId, partition: u32, batch: impl Into<Bytes>) -> Vec<u8> {
    encode(&ClientFrame::Publish {
        request: 7,
        topic,
        partition: PartitionId(partition),
        batch: batch.into(),
        may_schedule: false,
    })
}

/// One stream.
pub struct Raw {
    pub connection: Connection,
    pub send: SendStream,
    receive: RecvStream,
}

impl Raw {
    /// It would send early data, if the node let it.
    pub fn config() -> quinn::ClientConfig {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let mut tls = tls.dangerous().with_custom_certificate_verifier(Arc::new(OwnNode)).with_no_client_auth();
        tls.alpn_protocols = vec![weirline_wire::ALPN.to_vec()];
        tls.enable_early_data = true;
        quinn::ClientConfig::new(Arc::new(quinn::crypto::rustls::QuicClientConfig::try_from(tls).unwrap()))
    }

    pub async fn handshake(node: &Node) -> Result<Connection, ConnectionError> {
        let endpoint = Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
        endpoint.connect_with(Raw::config(), node.quic_address(), "node").unwrap().await
    }

    pub async fn connect(node: &Node) -> Raw {
        Raw::open(&Raw::handshake(node).await.unwrap()).await
    }

    pub async fn open(connection: &Connection) -> Raw {
        let (send, receive) = connection.open_bi().await.unwrap();
        Raw { connection: connection.clone(), send, receive }
    }

    /// Past its hello, and with the id of topic `t`.
    pub async fn greeted(node: &Node) -> (Raw, TopicId) {
        let mut raw = Raw::connect(node).await;
        assert!(matches!(raw.ask(&hello()).await, ServerFrame::Welcome(_)));
        match raw.ask(&encode(&ClientFrame::Lookup { request: 1, topic: "t".into(), consuming: false })).await {
            ServerFrame::Route { route, .. } => (raw, route.topic),
            other => panic!("{other:?} is no route"),
        }
    }

    pub async fn ask(&mut self, bytes: &[u8]) -> ServerFrame {
        self.send.write_all(bytes).await.unwrap();
        let mut header = [0; Header::BYTES];
        self.receive.read_exact(&mut header).await.unwrap();
        let header = Header::decode(header).unwrap();
        let mut body = vec![0; header.length];
        self.receive.read_exact(&mut body).await.unwrap();
        ServerFrame::decode(header.kind, body.into()).unwrap()
    }

    /// Sends `bytes`, expects a refusal that names `cause`, and gives its request number.
    pub async fn refused(&mut self, bytes: &[u8], code: Code, cause: &str) -> u64 {
        match self.ask(bytes).await {
            ServerFrame::Failed { request, failure } if failure.code == code && failure.detail.contains(cause) => {
                assert!(!failure.outcome_unknown, "{failure:?}");
                request
            }
            other => panic!("{other:?} is no {code:?} about {cause:?}"),
        }
    }

    /// As [`Raw::refused`], for a refusal that ends the connection.
    pub async fn refused_after(mut self, bytes: &[u8], code: Code, cause: &str) {
        assert_eq!(self.refused(bytes, code, cause).await, 0);
        assert_closed(&self.connection, code).await;
    }
}

pub async fn assert_closed(connection: &Connection, code: Code) {
    match connection.closed().await {
        ConnectionError::ApplicationClosed(close) => assert_eq!(close.error_code, code.number().into()),
        other => panic!("closed by {other}"),
    }
}

#[derive(Debug)]
struct OwnNode;

impl ServerCertVerifier for OwnNode {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("QUIC has no TLS 1.2".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
