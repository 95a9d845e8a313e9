//! What a client knows of the cluster: its members, how to connect to one, and where a topic's partitions are led.
//!
//! Any one live member is enough to find the rest.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use weirline_record::NodeId;
use weirline_wire::{ClientFrame, Route, ServerFrame, Target, Welcome};

use crate::discovery::{Discovery, Member, base_url, default_scheme};
use crate::hedge::first_success;
use crate::session::{Purpose, Session, unexpected};
use crate::token::Token;
use crate::transport::Transport;
use crate::{Backoff, ClientOptions, Error, lock};

/// For a handshake and hello, or for one lookup.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);
/// A handshake that takes this long may be aimed at an address that the node has left.
const SLOW_HANDSHAKE: Duration = Duration::from_millis(500);
const REFRESH_AT_MOST_EVERY: Duration = Duration::from_millis(250);

type LookupSession = Arc<tokio::sync::Mutex<Option<Session>>>;

pub(crate) struct Cluster {
    transport: Transport,
    pub discovery: Discovery,
    seeds: Vec<String>,
    pub patience: Duration,
    members: Mutex<Vec<Member>>,
    refreshed: tokio::sync::Mutex<Instant>,
    lookups: Mutex<BTreeMap<NodeId, LookupSession>>,
}

impl Cluster {
    pub async fn discover(options: ClientOptions) -> Result<Arc<Cluster>, Error> {
        if options.servers.is_empty() {
            return Err(Error::Options("no server was given".to_owned()));
        }
        let transport = Transport::new(options.ca_file.as_deref(), options.identity, options.mtu)?;
        let scheme = |server| if options.ca_file.is_some() { "https" } else { default_scheme(server) };
        let token = Token::new(options.token, options.token_file)?;
        let cluster = Cluster {
            discovery: Discovery::new(&transport, token, options.tenant),
            transport,
            seeds: options.servers.iter().map(|server| base_url(server, scheme(server))).collect(),
            patience: options.connect_timeout,
            members: Mutex::default(),
            refreshed: Instant::now().into(),
            lookups: Mutex::default(),
        };
        // A server that is not there is reported at once; one that is there and still starting is waited for.
        let starting = |error: &Error| error.code().is_some() && error.is_transient();
        cluster.retry(starting, || cluster.fetch_members()).await?;
        Ok(Arc::new(cluster))
    }

    pub fn members(&self) -> Vec<Member> {
        lock(&self.members).clone()
    }

    pub fn size(&self) -> usize {
        lock(&self.members).len()
    }

    /// Every member's first core, in random order, with those in `avoid` last.
    pub fn targets(&self, avoid: &[NodeId]) -> Vec<Target> {
        let target = |member: &Member| Target { node: member.id, address: member.quic.clone() };
        let mut targets: Vec<Target> = lock(&self.members).iter().map(target).collect();
        fastrand::shuffle(&mut targets);
        targets.sort_by_key(|target| avoid.contains(&target.node));
        targets
    }

    /// A member's first core. A node that is not known starts a refresh, so that the next try finds it.
    pub fn target(self: &Arc<Self>, node: NodeId) -> Option<Target> {
        let target = self.member(node).map(|member| Target { node, address: member.quic });
        if target.is_none() {
            self.refresh_soon();
        }
        target
    }

    /// The HTTP addresses of the seeds, then of the other members.
    pub fn servers(&self) -> Vec<String> {
        // A member is never asked over plain HTTP if a seed is asked over HTTPS.
        let scheme = if self.seeds.iter().any(|seed| seed.starts_with("https://")) { "https" } else { "http" };
        let mut servers = self.seeds.clone();
        for url in self.members().iter().map(|member| base_url(&member.http, scheme)) {
            if !servers.contains(&url) && url.starts_with(scheme) {
                servers.push(url);
            }
        }
        servers
    }

    /// GETs `path` from whichever node answers first.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        first_success(self.servers().into_iter().map(|url| self.discovery.get(url, path)).collect()).await
    }

    async fn fetch_members(&self) -> Result<(), Error> {
        let members =
            first_success(self.servers().into_iter().map(|url| self.discovery.members(url)).collect()).await?;
        lock(&self.lookups).retain(|node, _| members.iter().any(|member| member.id == *node));
        *lock(&self.members) = members;
        Ok(())
    }

    /// Learns the members again, unless that has just been done. On failure the old list stays.
    async fn refresh(&self) {
        let mut refreshed = self.refreshed.lock().await;
        if refreshed.elapsed() >= REFRESH_AT_MOST_EVERY {
            if let Err(error) = self.fetch_members().await {
                tracing::debug!(%error, "cannot refresh the list of members");
            }
            *refreshed = Instant::now();
        }
    }

    fn refresh_soon(self: &Arc<Self>) {
        if self.refreshed.try_lock().is_ok_and(|refreshed| refreshed.elapsed() >= REFRESH_AT_MOST_EVERY) {
            let cluster = self.clone();
            tokio::spawn(async move { cluster.refresh().await });
        }
    }

    fn member(&self, node: NodeId) -> Option<Member> {
        lock(&self.members).iter().find(|member| member.id == node).cloned()
    }

    /// Connects to a core and says hello.
    pub async fn open(self: &Arc<Self>, target: &Target, purpose: Purpose) -> Result<Session, Error> {
        if self.member(target.node).is_none() {
            self.refresh().await;
        }
        let member = self.member(target.node);
        let pin = member.as_ref().and_then(|member| member.certificate_sha256.as_deref());
        let greet = async {
            let connection = self.transport.connect(&target.address, pin, purpose).await?;
            Session::greet(connection, &self.discovery.hello()).await
        };
        let give_up = async {
            let started = Instant::now();
            while started.elapsed() < ATTEMPT_LIMIT && self.member(target.node) == member {
                tokio::time::sleep(SLOW_HANDSHAKE).await;
                self.refresh_soon();
            }
            Err(Error::Unreachable(format!("{target} does not answer over QUIC (UDP)")))
        };
        let opened = tokio::select! {
            biased;
            opened = greet => opened,
            failed = give_up => failed,
        };
        if matches!(opened, Err(Error::Unreachable(_))) {
            self.refresh_soon();
        }
        opened
    }

    /// Asks for a topic's route; the nodes in `avoid` only if no other answers.
    pub async fn route(
        self: &Arc<Self>,
        topic: &str,
        consuming: bool,
        avoid: &[NodeId],
    ) -> Result<(Route, Welcome), Error> {
        let ask = |target: Target| {
            let (cluster, topic) = (self.clone(), topic.to_owned());
            // As a task, so that the attempt that loses the race still leaves a good connection for the next time.
            async move { tokio::spawn(cluster.ask(target, topic, consuming)).await.unwrap_or(Err(Error::Closed)) }
        };
        first_success(self.targets(avoid).into_iter().map(ask).collect()).await
    }

    async fn ask(self: Arc<Self>, target: Target, topic: String, consuming: bool) -> Result<(Route, Welcome), Error> {
        let shared = lock(&self.lookups).entry(target.node).or_default().clone();
        let exchange = async {
            let mut kept = shared.lock().await;
            let mut session = match kept.take().filter(|session| session.connection.close_reason().is_none()) {
                Some(session) => session,
                None => self.open(&target, Purpose::Lookup).await?,
            };
            session.sender.send(&ClientFrame::Lookup { request: 1, topic, consuming }).await?;
            let answer = match session.receiver.next().await? {
                ServerFrame::Route { route, .. } => Ok((route, session.welcome.clone())),
                ServerFrame::Failed { failure, .. } => Err(Error::Server(failure)),
                other => return Err(unexpected(&other)),
            };
            *kept = Some(session);
            answer
        };
        let silent = |_| Err(Error::Unreachable(format!("{target} does not answer over QUIC (UDP)")));
        tokio::time::timeout(ATTEMPT_LIMIT, exchange).await.unwrap_or_else(silent)
    }

    /// Repeats `attempt` through transient errors, for as long as the client's `connect_timeout`.
    pub async fn patiently<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        self.retry(Error::is_transient, attempt).await
    }

    async fn retry<T, F: Future<Output = Result<T, Error>>>(
        &self,
        again: impl Fn(&Error) -> bool,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        let mut obstacle = "no server has answered".to_owned();
        let attempts = async {
            let mut backoff = Backoff::new(Duration::from_millis(250));
            loop {
                match attempt().await {
                    Err(error) if again(&error) => obstacle = error.to_string(),
                    ended => return ended,
                }
                tokio::time::sleep(backoff.next_wait(fastrand::u64(..))).await;
            }
        };
        let ended = tokio::time::timeout(self.patience, attempts).await;
        ended.unwrap_or(Err(Error::Timeout(obstacle)))
    }
}
