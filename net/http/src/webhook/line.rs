//! One place for a request to a sink: a connection that is opened when it is needed and kept for the next.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use weirline_io::{Shutdown, spawn, timeout};

use super::breaker::Trouble;
use super::dial::Dialer;
use super::verdict::Failure;

/// The most that is read of an answer's headers, and of its body. A longer body costs the connection.
const ANSWER_BYTES: usize = 64 << 10;
/// The status decides, so a body is not waited for long.
const BODY_LIMIT: Duration = Duration::from_secs(1);

/// Counts a core's lines.
#[derive(Clone, Default)]
pub(super) struct Census(Rc<Cell<usize>>);

impl Census {
    pub fn lines(&self) -> usize {
        self.0.get()
    }
}

pub(super) struct Line {
    census: Census,
    connection: Option<Connection>,
    pub used_at: Instant,
}

struct Connection {
    requests: SendRequest<Full<Bytes>>,
    closed: Shutdown,
}

impl Drop for Line {
    fn drop(&mut self) {
        self.census.0.update(|lines| lines - 1);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.closed.trigger();
    }
}

impl Line {
    pub fn new(census: &Census) -> Line {
        census.0.update(|lines| lines + 1);
        Line { census: census.clone(), connection: None, used_at: Instant::now() }
    }

    /// The answer with the start of its body, or why there is none within `limit`.
    pub async fn exchange(
        &mut self,
        dialer: &Dialer,
        request: Request<Bytes>,
        limit: Duration,
    ) -> Result<Response<Vec<u8>>, Failure> {
        let silent = || unserved(format!("the sink did not answer in {} ms (ack_timeout_ms)", limit.as_millis()));
        let (connection, answer) = timeout(limit, self.send(dialer, request)).await.ok_or_else(silent)??;
        let (head, mut body) = answer.into_parts();
        let mut content = Vec::new();
        let read = async {
            while content.len() <= ANSWER_BYTES {
                let Some(frame) = body.frame().await else { return Some(()) };
                content.extend_from_slice(&frame.ok()?.into_data().unwrap_or_default());
            }
            None
        };
        self.connection = timeout(BODY_LIMIT, read).await.flatten().map(|()| connection);
        self.used_at = Instant::now();
        Ok(Response::from_parts(head, content))
    }

    async fn send(
        &mut self,
        dialer: &Dialer,
        request: Request<Bytes>,
    ) -> Result<(Connection, Response<Incoming>), Failure> {
        // A server may close a kept connection at any moment, which must not cost the event an attempt.
        if let Some(mut kept) = self.connection.take()
            && let Ok(answer) = kept.send(request.clone()).await
        {
            return Ok((kept, answer));
        }
        let mut fresh = Connection::open(dialer).await?;
        let answer = fresh.send(request).await.map_err(broken)?;
        Ok((fresh, answer))
    }
}

impl Connection {
    async fn open(dialer: &Dialer) -> Result<Connection, Failure> {
        let stream = dialer.connect().await.map_err(|cause| Failure::unanswered(Some(Trouble::Unreached), cause))?;
        let (requests, driver) = Builder::new().max_buf_size(ANSWER_BYTES).handshake(stream).await.map_err(broken)?;
        let connection = Connection { requests, closed: Shutdown::new() };
        let closed = connection.closed.clone();
        // Its errors reach the request that they concern.
        spawn(async move { drop(closed.until(driver).await) });
        Ok(connection)
    }

    async fn send(&mut self, request: Request<Bytes>) -> hyper::Result<Response<Incoming>> {
        self.requests.ready().await?;
        self.requests.send_request(request.map(Full::new)).await
    }
}

fn unserved(cause: String) -> Failure {
    Failure::unanswered(Some(Trouble::Unserved), cause)
}

fn broken(error: hyper::Error) -> Failure {
    unserved(format!("the sink gave no HTTP answer: {}", std::error::Error::source(&error).unwrap_or(&error)))
}
