//! The way of every request: its route, the origin check, admission, and then its handler.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use http::header::{AUTHORIZATION, CONNECTION, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request};
use hyper::body::Incoming;
use weirline_core::{Credentials, Engine};
use weirline_io::{Shutdown, yield_if_needed};

use crate::answer::{Answer, Unsent};
use crate::call::Call;
use crate::fault::Fault;
use crate::route::{self, Access, Content, Effect, Route};
use crate::upload::Upload;
use crate::{Settings, origin};

/// What the connections of one core share.
pub(crate) struct Application {
    pub engine: Engine,
    pub settings: Settings,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub shutdown: Shutdown,
    pub unsent: Unsent,
}

/// The work that one request causes.
pub(crate) struct Work {
    pub answer: LocalBoxFuture<'static, Answer>,
    /// Whether it runs to its end even if the client leaves.
    pub must_finish: bool,
}

impl Application {
    pub(crate) fn begin(self: &Rc<Self>, request: Request<Incoming>) -> Work {
        let (head, body) = request.into_parts();
        let upload = Upload::new(body, self.settings.body_timeout_ms);
        match route::find(&head.method, head.uri.path()) {
            Ok(route) => {
                let call = Call { application: self.clone(), route, head, upload, context: None };
                Work { answer: run(call).boxed_local(), must_finish: route.effect == Effect::Writes }
            }
            Err(fault) => Work { answer: conclude(Err(fault), head, upload).boxed_local(), must_finish: false },
        }
    }
}

async fn run(mut call: Call) -> Answer {
    yield_if_needed().await;
    let route: &Route = call.route;
    let mut outcome = match admit(&mut call) {
        Ok(()) => (route.handler)(&mut call).await,
        Err(fault) => Err(fault),
    };
    if route.request == Content::Events {
        outcome = outcome.map_err(Fault::rejected_unless_stated);
    }
    conclude(outcome, call.head, call.upload).await
}

fn admit(call: &mut Call) -> Result<(), Fault> {
    let Application { engine, settings, .. } = &*call.application;
    if settings.local_only {
        origin::check(&call.head.headers, &settings.allowed_hosts, call.route.effect == Effect::Reads)?;
    }
    if call.route.access != Access::Public {
        call.context = Some(engine.admit(Credentials { token: bearer_token(&call.head.headers) })?);
    }
    call.check_query()
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

async fn conclude(outcome: Result<Answer, Fault>, head: Parts, upload: Upload) -> Answer {
    let mut answer = outcome.unwrap_or_else(|fault| fault.located(&head.uri).into_answer());
    // Answers repeat users' text, which no browser may take for a page.
    answer.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if !upload.finish(&head.headers).await {
        answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    answer
}
