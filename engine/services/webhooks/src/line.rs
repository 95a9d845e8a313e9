//! One place for a request to a sink: a connection that is opened when it is needed and kept for the next.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};

use crate::Shared;
use crate::breaker::Trouble;
use crate::client::{ANSWER_BYTES, Body, Connection, Dialer};
use crate::verdict::Failure;

/// The status decides, so a body is not waited for long.
const BODY_LIMIT: Duration = Duration::from_secs(1);

/// Counts a core's lines.
#[derive(Default)]
pub(super) struct Census(Cell<usize>);

impl Census {
    pub fn lines(&self) -> usize {
        self.0.get()
    }
}

pub(super) struct Line<'a> {
    shared: &'a Shared,
    dialer: &'a dyn Dialer,
    connection: Option<Box<dyn Connection>>,
    pub used_at: Duration,
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        self.shared.census.0.update(|lines| lines - 1);
    }
}

impl<'a> Line<'a> {
    pub fn new(shared: &'a Shared, dialer: &'a dyn Dialer) -> Line<'a> {
        shared.census.0.update(|lines| lines + 1);
        Line { shared, dialer, connection: None, used_at: shared.broker.runtime().now() }
    }

    /// The answer with the start of its body, or why there is none within `limit`.
    pub async fn exchange(&mut self, request: Request<Bytes>, limit: Duration) -> Result<Response<Vec<u8>>, Failure> {
        let runtime = self.shared.broker.runtime();
        let silent = || unserved(format!("the sink did not answer in {} ms (ack_timeout_ms)", limit.as_millis()));
        let (connection, answer) = runtime.timeout(limit, self.send(request)).await.ok_or_else(silent)??;
        let (head, mut body) = answer.into_parts();
        let mut content = Vec::new();
        let read = async {
            while content.len() <= ANSWER_BYTES {
                let Some(piece) = body.next().await else { return Some(()) };
                content.extend_from_slice(&piece.ok()?);
            }
            None
        };
        self.connection = runtime.timeout(BODY_LIMIT, read).await.flatten().map(|()| connection);
        self.used_at = runtime.now();
        Ok(Response::from_parts(head, content))
    }

    async fn send(&mut self, request: Request<Bytes>) -> Result<(Box<dyn Connection>, Response<Body>), Failure> {
        // A server may close a kept connection at any moment, which must not cost the event an attempt.
        if let Some(mut kept) = self.connection.take()
            && let Ok(answer) = kept.send(request.clone()).await
        {
            return Ok((kept, answer));
        }
        let unreached = |cause| Failure::unanswered(Some(Trouble::Unreached), cause);
        let mut fresh = self.dialer.connect().await.map_err(unreached)?;
        let answer = fresh.send(request).await;
        Ok((fresh, answer.map_err(|cause| unserved(format!("the sink gave no HTTP answer: {cause}")))?))
    }
}

fn unserved(cause: String) -> Failure {
    Failure::unanswered(Some(Trouble::Unserved), cause)
}
