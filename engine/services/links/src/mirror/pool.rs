//! One core's connections to one source, made when they are needed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use weirline_broker::{Broker, Budget, Problem};
use weirline_control::links::{Link, Remote};
use weirline_record::TenantId;

use super::connection::Connection;
use crate::channel::{Dialer, Endpoint};

/// For each address, so that a dead one leaves time for the next.
const DIAL_LIMIT: Duration = Duration::from_secs(5);
/// How long those who want a connection share one failure to make it.
const FAILURE_LIFE: Duration = Duration::from_millis(500);
const NODES_TRIED: usize = 3;
const MOST_CONNECTIONS: usize = 1_024;

type Dialled = Shared<LocalBoxFuture<'static, (Duration, Result<Rc<Connection>, String>)>>;

pub(super) struct Pool {
    way: Rc<Way>,
    /// `None` stands for any node.
    connections: RefCell<BTreeMap<Option<Endpoint>, Dialled>>,
}

struct Way {
    broker: Broker,
    dialer: Rc<dyn Dialer>,
    memory: Budget,
    tenant: TenantId,
    remote: Remote,
    /// The nodes that were last listed, for when none of the servers that the link names answers.
    nodes: RefCell<Vec<Endpoint>>,
}

impl Pool {
    pub fn new(broker: &Broker, dialer: &Rc<dyn Dialer>, memory: &Budget, link: &Link) -> Pool {
        let (broker, dialer, memory, remote) =
            (broker.clone(), dialer.clone(), memory.clone(), link.config.remote.clone());
        let way = Way { broker, dialer, memory, tenant: link.tenant, remote, nodes: RefCell::default() };
        Pool { way: Rc::new(way), connections: RefCell::default() }
    }

    pub fn remote(&self) -> &Remote {
        &self.way.remote
    }

    pub async fn connection(&self, to: Option<&Endpoint>) -> Result<Rc<Connection>, Problem> {
        let dialled = {
            let (mut connections, now) = (self.connections.borrow_mut(), self.way.broker.runtime().now());
            let is_spent = |dialled: &Dialled| match dialled.peek() {
                Some((_, Ok(connection))) => connection.is_broken(),
                Some((at, Err(_))) => now >= *at + FAILURE_LIFE,
                None => false,
            };
            let key = to.cloned();
            if connections.get(&key).is_none_or(is_spent) {
                connections.retain(|_, dialled| !is_spent(dialled));
                if to.is_some() && connections.len() >= MOST_CONNECTIONS {
                    return Err(Problem::unavailable(format!("the source has more than {MOST_CONNECTIONS} cores")));
                }
                let (way, to) = (self.way.clone(), key.clone());
                let dial = async move {
                    let connection = way.dial(to).await;
                    (way.broker.runtime().now(), connection)
                };
                connections.insert(key.clone(), dial.boxed_local().shared());
            }
            connections[&key].clone()
        };
        dialled.await.1.map_err(Problem::unavailable)
    }
}

impl Way {
    async fn dial(&self, to: Option<Endpoint>) -> Result<Rc<Connection>, String> {
        let (runtime, allow_private) = (self.broker.runtime(), self.broker.control().allows_private_targets());
        let (candidates, mut cause) = match to {
            Some(endpoint) => (vec![endpoint], None),
            None => {
                let cause = self.discover(allow_private).await.err();
                let mut nodes = self.nodes.borrow().clone();
                let turn = (runtime.random() as usize).checked_rem(nodes.len()).unwrap_or(0);
                nodes.rotate_left(turn);
                (nodes, cause)
            }
        };
        for endpoint in candidates.iter().take(NODES_TRIED) {
            let silent = || Err(format!("{} does not answer over QUIC, which needs UDP", endpoint.address));
            let channel = runtime.timeout(DIAL_LIMIT, self.dialer.connect(&self.remote, endpoint, allow_private)).await;
            match channel.unwrap_or_else(silent) {
                Ok(channel) => return Ok(Rc::new(Connection::new(runtime, channel, self.memory.clone(), self.tenant))),
                Err(error) => drop(cause.get_or_insert(error)),
            }
        }
        Err(cause.unwrap_or_else(|| "the source lists no live node".into()))
    }

    async fn discover(&self, allow_private: bool) -> Result<(), String> {
        let mut cause = None;
        for server in &self.remote.servers {
            let listing = self.dialer.discover(&self.remote, server, allow_private);
            match self.broker.runtime().timeout(DIAL_LIMIT, listing).await {
                Some(Ok(nodes)) => {
                    self.nodes.replace(nodes);
                    return Ok(());
                }
                Some(Err(error)) => drop(cause.get_or_insert(format!("{server}: {error}"))),
                None => drop(cause.get_or_insert(format!("{server} does not answer"))),
            }
        }
        Err(cause.unwrap_or_default())
    }
}
