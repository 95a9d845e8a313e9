//! Responses: at once, when a task's turn has ended, or as Server-Sent Events.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, LocalBoxFuture, Shared, select};
use futures_util::{StreamExt, stream};
use http::Response;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use weirline_agents::{TaskError, TaskId, TaskState, TaskWatch, Update};
use weirline_broker::Broker;

use crate::Body;
use crate::envelope::Id;
use crate::error::{Error, Kind};
use crate::methods::Reply;

const JSON: &str = "application/json";

fn response(media_type: &'static str, body: Body) -> Response<Body> {
    let builder = Response::builder().header(CONTENT_TYPE, media_type).header(CACHE_CONTROL, "no-store");
    // Asks a reverse proxy to pass each piece on at once.
    builder.header("x-accel-buffering", "no").body(body).expect("the headers are constants")
}

pub(crate) fn whole(json: Vec<u8>) -> Response<Body> {
    let length = json.len();
    let mut response = response(JSON, stream::iter([json]).boxed_local());
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response
}

/// In JSON a line break is only ever white space, but it would end the field.
fn event(json: Vec<u8>) -> Vec<u8> {
    let one_line = json.into_iter().filter(|byte| !b"\r\n".contains(byte));
    b"data: ".iter().copied().chain(one_line).chain(*b"\n\n").collect()
}

#[derive(Clone)]
pub(crate) struct Responder {
    pub broker: Broker,
    /// The longest silence on a stream.
    pub keep_alive: Duration,
    /// Once it has ended, no answer waits for a task.
    pub stopping: Shared<LocalBoxFuture<'static, ()>>,
}

impl Responder {
    pub(crate) fn respond(&self, id: Id, reply: Reply) -> Response<Body> {
        let responder = self.clone();
        match reply {
            Reply::Now(result) => whole(id.success(&result)),
            Reply::Outcome(watch, history) => {
                let later = async move {
                    let outcome = responder.unless_stopping(watch.id().clone(), watch.outcome(history)).await;
                    outcome.map_or_else(|error| id.failure(&error), |update| id.success(&update))
                };
                response(JSON, stream::once(later).boxed_local())
            }
            Reply::Stream { first, watch, one_turn } => {
                let first = stream::iter([event(id.success(&Update::Task(*first)))]);
                let source = Source { responder, id, watch, one_turn };
                let rest = stream::unfold(Some(source), async |source| source?.next().await);
                response("text/event-stream", self.kept_alive(first.chain(rest).boxed_local()))
            }
        }
    }

    fn kept_alive(&self, events: Body) -> Body {
        let next = async |(mut events, responder): (Body, Responder)| {
            let next = responder.broker.runtime().timeout(responder.keep_alive, events.next()).await;
            Some((next.unwrap_or_else(|| Some(b": keep-alive\n\n".to_vec()))?, (events, responder)))
        };
        stream::unfold((events, self.clone()), next).boxed_local()
    }

    async fn unless_stopping<T>(
        &self,
        task: TaskId,
        wait: impl Future<Output = Result<T, TaskError>>,
    ) -> Result<T, Error> {
        match select(pin!(wait), self.stopping.clone()).await {
            Either::Left((outcome, _)) => Ok(outcome?),
            Either::Right(_) => {
                Err(Kind::Internal.because(format!("this node is stopping; task {task} goes on, so ask another node")))
            }
        }
    }
}

struct Source {
    responder: Responder,
    id: Id,
    watch: TaskWatch,
    one_turn: bool,
}

impl Source {
    /// The next event, and the source if more may follow.
    async fn next(mut self) -> Option<(Vec<u8>, Option<Source>)> {
        Some(match self.responder.unless_stopping(self.watch.id().clone(), self.watch.next()).await.transpose()? {
            Ok(update) => {
                let asks =
                    matches!(&update, Update::StatusUpdate { status, .. } if status.state == TaskState::InputRequired);
                (event(self.id.success(&update)), (!(asks && self.one_turn)).then_some(self))
            }
            Err(error) => (event(self.id.failure(&error)), None),
        })
    }
}
