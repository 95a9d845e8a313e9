//! The way of every request: its route, the origin check, admission, and then its handler.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use http::HeaderValue;
use http::header::{CONNECTION, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use weirline_broker::{Action, Broker, Rule, Scope};
use weirline_io::{Shutdown, yield_if_needed};
use weirline_services::Services;

use crate::answer::Answer;
use crate::call::Call;
use crate::client::Client;
use crate::fault::Fault;
use crate::route::{self, Access, Content, Effect, Route};
use crate::unsent::Unsent;
use crate::upload::{Incoming, Upload};
use crate::{Settings, editing, origin};

/// What the connections of one core share.
pub(crate) struct Application {
    pub broker: Broker,
    pub services: Services,
    pub settings: Settings,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub shutdown: Shutdown,
    pub tally: Rc<crate::tally::Tally>,
    pub mount: crate::Mount,
    pub unsent: Unsent,
    pub extra_requests: crate::http2::ExtraRequests,
}

/// The work that one request causes.
pub(crate) struct Work {
    pub answer: LocalBoxFuture<'static, Answer>,
    /// Whether it runs to its end even if the client leaves.
    pub must_finish: bool,
}

impl Application {
    pub(crate) fn begin(self: &Rc<Self>, client: &Rc<Client>, head: Parts, body: Incoming) -> Work {
        let upload = Upload::new(body, self.settings.body_timeout_ms);
        match route::find(&head.method, head.uri.path()) {
            Ok(route) => {
                let call =
                    Call { application: self.clone(), client: client.clone(), route, head, upload, context: None };
                Work { answer: run(call).boxed_local(), must_finish: route.effect == Effect::Writes }
            }
            Err(fault) => Work { answer: conclude(Err(fault), head, upload).boxed_local(), must_finish: false },
        }
    }
}

async fn run(mut call: Call) -> Answer {
    yield_if_needed().await;
    let route: &Route = call.route;
    let mut outcome = match admit(&mut call).await {
        Ok(()) => editing::serve(&mut call).await,
        Err(fault) => Err(fault),
    };
    if matches!(route.request, Content::Events) {
        outcome = outcome.map_err(Fault::rejected_unless_stated);
    }
    let answer = conclude(outcome, call.head, call.upload).await;
    call.application.tally.count(route.operation, answer.status());
    answer
}

async fn admit(call: &mut Call) -> Result<(), Fault> {
    let Application { broker, settings, .. } = &*call.application;
    if settings.local_only {
        origin::check(&call.head.headers, &settings.allowed_hosts, call.route.effect == Effect::Reads)?;
    }
    if call.route.access != Access::Public {
        let context = call.client.admit(broker, &call.head, call.route.operation).await?;
        match call.route.access {
            Access::Granted(action) if call.route.parameters().any(|name| name == "topic") => {
                let subscription =
                    call.route.parameters().any(|name| name == "subscription").then(|| call.subscription());
                let scope = match &subscription {
                    Some(name) => Scope::Subscription(name),
                    None if action == Action::Inspect => Scope::AnySubscription,
                    None => Scope::Topic,
                };
                broker.access().permit(&context, Rule::GrantedWithin(action, &call.topic(), scope))?;
                if weirline_broker::delivery::is_pattern(&call.topic()) {
                    let detail = "a name with '*' is not a valid topic name; subscriptions over many topics are at /v1/subscriptions";
                    return Err(weirline_broker::Problem::invalid(detail).into());
                }
            }
            Access::Granted(action) if call.route.parameters().any(|name| name == "subscription") => {
                broker.access().permit(&context, Rule::InGroup(action, &call.subscription()))?;
            }
            Access::Granted(action) if call.route.parameters().any(|name| name == "agent") => {
                let name = weirline_agents::grant_name(&call.name("agent"));
                broker.access().permit(&context, Rule::GrantedWithin(action, &name, Scope::AnySubscription))?;
            }
            Access::Monitor => broker.access().permit(&context, Rule::Monitor)?,
            Access::Operator => broker.access().permit(&context, Rule::Operator)?,
            Access::Public | Access::Admitted | Access::Granted(_) => {}
        }
        call.upload.payer = context.payer();
        call.context = Some(context);
    }
    call.check_query()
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
