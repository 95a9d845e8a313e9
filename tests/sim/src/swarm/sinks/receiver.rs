//! What is at the other end of a webhook: a receiver with moods, which records each request in the history.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http::{Method, Request, Response};
use url::Url;
use weirline_webhooks::{Body, Connection, Dialer, HttpClient};

use crate::history::{Post, Reply};
use crate::swarm::plan::{Fault, pick};
use crate::swarm::stage::Stage;

const LATENCY: Duration = Duration::from_millis(5);

/// How a receiver treats every event alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mood {
    #[default]
    Healthy,
    /// It takes no connection, and breaks those that it has.
    Down,
    /// It takes up to twice the time that the sender allows.
    Slow,
    Answers {
        status: u16,
        retry_after: bool,
    },
}

impl Mood {
    pub(super) fn any(stage: &Stage, random: &mut Rng) -> Mood {
        // The end of a Retry-After is shared as a time of day, so a stepped clock would stretch it beyond any bound.
        let retry_after = random.bool() && !stage.plan.has(Fault::ClockStep);
        let status = pick(random, &[429, 429, 500, 502, 503, 504]);
        let answers = Mood::Answers { status, retry_after };
        pick(random, &[Mood::Healthy, Mood::Healthy, Mood::Healthy, Mood::Down, Mood::Slow, answers, answers])
    }
}

pub(super) fn url_of(sink: usize) -> String {
    format!("http://receiver.example/{sink}")
}

pub(super) struct Receivers(pub(super) Rc<Stage>);

#[derive(Clone)]
struct Receiver {
    stage: Rc<Stage>,
    sink: usize,
}

impl HttpClient for Receivers {
    fn dialer(&self, url: &Url, _allow_private: bool) -> Box<dyn Dialer> {
        Box::new(Receiver { stage: self.0.clone(), sink: url.path()[1..].parse().expect("the path names a sink") })
    }
}

impl Dialer for Receiver {
    fn connect(&self) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, String>> {
        Box::pin(async {
            self.stage.cluster.sleep(LATENCY / 5).await;
            if self.mood() == Mood::Down {
                self.stage.count("webhooks: no connection");
                return Err("connection refused".into());
            }
            Ok(Box::new(self.clone()) as Box<dyn Connection>)
        })
    }
}

impl Connection for Receiver {
    fn send(&mut self, request: Request<Bytes>) -> LocalBoxFuture<'_, Result<Response<Body>, String>> {
        self.answer(request).boxed_local()
    }
}

impl Receiver {
    fn mood(&self) -> Mood {
        if self.stage.is_stormy() { self.stage.sinks.all[self.sink].mood.get() } else { Mood::Healthy }
    }

    async fn answer(&self, request: Request<Bytes>) -> Result<Response<Body>, String> {
        let (stage, terms) = (&self.stage, &self.stage.sinks.all[self.sink].terms);
        if self.mood() == Mood::Down {
            return Err("connection reset".into());
        }
        let record = (request.method() == Method::POST).then(|| self.record(&request));
        let longest = if self.mood() == Mood::Slow { Duration::from_millis(terms.ack_timeout_ms * 2) } else { LATENCY };
        stage.rest(&mut stage.cluster.random(), longest).await;

        let event = record.map(|record| stage.history.borrow().sinks[self.sink].posts[record].event);
        let is_poison = event.is_some_and(|event| event.checked_rem(terms.poison) == Some(1));
        let (status, retry_after) = match self.mood() {
            Mood::Down => return Err("connection reset".into()),
            Mood::Answers { status, retry_after } => (status, retry_after),
            _ if is_poison && (stage.is_stormy() || terms.poison_lasts) => (terms.poison_status, false),
            _ => (204, false),
        };
        stage.count(format!("webhooks: {status}"));
        let mut response = Response::builder().status(status);
        if retry_after {
            response = response.header("retry-after", 1);
        }
        if status == 204 {
            response = response.header("webhook-allowed-origin", "*");
        }
        if let Some(record) = record {
            let posts = &mut stage.history.borrow_mut().sinks[self.sink].posts;
            let (overtaken_by, post) = (posts.len() - record - 1, &mut posts[record]);
            post.overtaken_by = overtaken_by;
            post.reply = match status {
                204 => Reply::Accepted,
                429 | 502..=504 => Reply::Unavailable,
                _ => Reply::Refused,
            };
            tracing::debug!("sink {} answers {status} to {post:?}", self.sink);
        }
        Ok(response.body(stream::empty().boxed_local()).expect("the response is well formed"))
    }

    /// Until it is answered, a request counts as one that met no service.
    fn record(&self, request: &Request<Bytes>) -> usize {
        let header = |name| request.headers()[name].to_str().expect("the header is text");
        let (event, attempt) = (header("ce-id").parse(), header("webhook-attempt").parse());
        let post = Post {
            message: header("webhook-id").to_owned(),
            event: event.expect("the id is a number"),
            attempt: attempt.expect("the attempt is a number"),
            began: self.stage.now(),
            reply: Reply::Unavailable,
            overtaken_by: 0,
        };
        if self.stage.sinks.are_held.get() {
            self.stage.fail(format!("a sink that a restore holds got {post:?}"));
        }
        tracing::debug!("sink {} gets {post:?}", self.sink);
        let posts = &mut self.stage.history.borrow_mut().sinks[self.sink].posts;
        posts.push(post);
        posts.len() - 1
    }
}
