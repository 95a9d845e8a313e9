//! The A2A adapter: version 1.0 of the protocol, in its JSON-RPC binding. `docs/a2a.md` is its manual.
//!
//! It translates requests into calls on the agents' service, and has no state, socket or access check of its own. Whoever mounts
//! it does the HTTP and admits the caller.

#![forbid(unsafe_code)]

mod answer;
mod card;
mod envelope;
mod error;
mod methods;
mod params;

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::stream::LocalBoxStream;
use http::{Method, Request, Response};
use weirline_agents::Agents;
use weirline_broker::{Broker, Context, Problem};

use self::answer::Responder;

/// The pieces of a response, each made only when it is asked for.
pub type Body = LocalBoxStream<'static, Vec<u8>>;

/// One core's gateway to every agent.
#[derive(Clone)]
pub struct Gateway {
    broker: Broker,
    agents: Agents,
    responder: Responder,
}

impl Gateway {
    /// `keep_alive` is the longest silence on a stream. Once `stopping` has ended, no answer waits for a task.
    pub fn new(
        broker: Broker,
        agents: Agents,
        keep_alive: Duration,
        stopping: impl Future<Output = ()> + 'static,
    ) -> Gateway {
        let responder = Responder { broker: broker.clone(), keep_alive, stopping: stopping.boxed_local().shared() };
        Gateway { broker, agents, responder }
    }

    /// Answers a POST as a JSON-RPC call to `agent`, and anything else with its card. The request's URI must be absolute.
    ///
    /// Whatever the request changes is done when this returns; waiting for a task is left to the body, which may be
    /// dropped at any time. A problem that is not about the call itself, such as a quota, is for HTTP to report.
    pub async fn answer(
        &self,
        context: &Context,
        agent: &str,
        request: &Request<Bytes>,
    ) -> Result<Response<Body>, Problem> {
        let card = self.agents.registry.card(context, agent).await?;
        if request.method() != Method::POST {
            return Ok(card::serve(card, request, self.broker.access().authenticates()));
        }
        let (id, call) = envelope::open(request);
        let caller = methods::Caller { agents: &self.agents, context, agent, card: &card, headers: request.headers() };
        let outcome = match call {
            Ok(call) => caller.carry_out(&call).await,
            Err(error) => Err(error),
        };
        match outcome {
            Ok(reply) => Ok(self.responder.respond(id, reply)),
            Err(error::Error::Broker(problem)) => Err(problem),
            Err(error) => Ok(answer::whole(id.failure(&error))),
        }
    }
}
