//! A client of HTTP/2 with prior knowledge, which lets a test take each step of a request by itself.

use std::future::poll_fn;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use tokio::task::JoinHandle;
use ureq::http::Request;
use weirline_e2e::{Node, Response};

pub struct Connection {
    requests: SendRequest<Bytes>,
    pub host: String,
    /// Ends with the connection.
    pub driver: JoinHandle<Result<(), h2::Error>>,
}

pub struct Exchange {
    pub body: SendStream<Bytes>,
    answer: ResponseFuture,
}

impl Connection {
    pub async fn open(node: &Node) -> Connection {
        let tcp = tokio::net::TcpStream::connect(node.http_address()).await.unwrap();
        let handshake = h2::client::Builder::new().initial_connection_window_size(1 << 30).handshake(tcp);
        let (requests, connection) = handshake.await.unwrap();
        Connection { requests, host: "localhost".into(), driver: tokio::spawn(connection) }
    }

    /// Sends a request's headers.
    pub async fn begin(&self, method: &str, target: &str, headers: &[(&str, &str)]) -> Exchange {
        let request = Request::builder().method(method).uri(format!("http://{}{target}", self.host));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut ready = self.requests.clone().ready().await.unwrap();
        let (answer, body) = ready.send_request(request.body(()).unwrap(), false).unwrap();
        Exchange { body, answer }
    }

    /// Returns once the node asks for the body: from then on the request is in flight.
    pub async fn begin_post(&self, target: &str, headers: &[(&str, &str)]) -> Exchange {
        let mut exchange = self.begin("POST", target, &[headers, &[("expect", "100-continue")]].concat()).await;
        let invitation = poll_fn(|context| exchange.answer.poll_informational(context)).await;
        assert_eq!(invitation.expect("no 100 came").unwrap().status(), 100);
        exchange
    }

    pub async fn send(&self, method: &str, target: &str, headers: &[(&str, &str)], body: impl ToString) -> Response {
        self.begin(method, target, headers).await.end(body).response().await
    }
}

impl Exchange {
    pub fn end(mut self, body: impl ToString) -> Exchange {
        // The node may have answered already.
        let _ = self.body.send_data(body.to_string().into(), true);
        self
    }

    pub async fn head(self) -> (Response, RecvStream) {
        let (head, body) = self.answer.await.unwrap().into_parts();
        (Response { status: head.status.as_u16(), headers: head.headers, body: Vec::new() }, body)
    }

    pub async fn response(self) -> Response {
        let (mut response, mut body) = self.head().await;
        while let Some(piece) = next_piece(&mut body).await {
            response.body.extend(piece);
        }
        response
    }
}

pub async fn next_piece(body: &mut RecvStream) -> Option<Bytes> {
    let piece = body.data().await?.unwrap();
    body.flow_control().release_capacity(piece.len()).unwrap();
    Some(piece)
}
