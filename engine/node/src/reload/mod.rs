//! What changes while a node runs: its certificates, its issuers' keys, and at SIGHUP what its settings say of those
//! and of the admin token. One thread keeps all of it, and tells the cores.
//!
//! Invariant: what cannot be used changes nothing. A reload is applied whole or not at all.

mod discovery;
mod issuer;
mod restart;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use weirline_broker::{AdminToken, Advertised, Broker, Trust};
use weirline_io::{Mailbox, mailbox, spawn};

use self::issuer::{Fetched, Issuer};
use self::restart::Written;
use crate::config::Config;
use crate::peer::split_host_port;
use crate::tls::Credentials;
use crate::tls::reload::Certificates;
use crate::{Flags, NodeError};

/// How often the files are compared.
const INTERVAL: Duration = Duration::from_millis(500);

enum Event {
    Reload,
    Fetched(Fetched),
}

/// The latest trust, and the cores that are told of the next.
struct Board {
    trust: Arc<Trust>,
    cores: Vec<Mailbox<Arc<Trust>>>,
}

pub(crate) struct Watcher {
    board: Arc<Mutex<Board>>,
    events: Sender<Event>,
}

struct Reloader {
    flags: Flags,
    /// The settings that the node started with.
    started: Written,
    certificates: Option<Certificates>,
    issuers: Vec<Issuer>,
    /// `None` on a node without authentication.
    admin_token: Option<AdminToken>,
    failures: u64,
    events: Sender<Event>,
}

/// Fails where the node could not start for its issuers. Nothing is fetched.
pub(crate) fn check_issuers(config: &Config) -> Result<(), NodeError> {
    config.jwt.iter().try_for_each(|settings| Issuer::prepare(settings, config.insecure).map(drop))
}

impl Reloader {
    fn run(mut self, events: &Receiver<Event>, board: &Mutex<Board>) {
        let mut next_look = Instant::now() + INTERVAL;
        loop {
            match events.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
                Ok(Event::Reload) => {
                    let outcome = self.reload();
                    self.failures += u64::from(outcome.is_err());
                    self.tell(board);
                    log_reload(outcome);
                }
                Ok(Event::Fetched(fetched)) => {
                    if let Some(issuer) = self.issuers.iter_mut().find(|issuer| issuer.has_asked_for(&fetched)) {
                        issuer.take(fetched);
                        self.failures += u64::from(issuer.keeps_failing());
                        self.tell(board);
                    }
                }
                Err(_) => {
                    next_look = Instant::now() + INTERVAL;
                    if self.look_at_files() {
                        self.tell(board);
                    }
                }
            }
        }
    }

    /// Says whether the trust has changed.
    fn look_at_files(&mut self) -> bool {
        let certificates = self.certificates.iter_mut().map(|certificates| ("certificates", certificates.poll()));
        let mut changed = false;
        for (files, outcome) in certificates.chain(self.issuers.iter_mut().map(|issuer| ("JWT keys", issuer.poll()))) {
            changed |= outcome != Ok(false);
            match outcome {
                Ok(true) => tracing::info!(files, "reloaded"),
                Ok(false) => {}
                Err(cause) => {
                    self.failures += 1;
                    tracing::error!(files, cause, "the changed files cannot be used, so the old ones stay in use");
                }
            }
        }
        changed
    }

    /// Gives the keys that have changed and need a restart.
    fn reload(&mut self) -> Result<Vec<String>, NodeError> {
        let config = Config::load(&self.flags)?;
        // Turning authentication on or off changes what a listener allows, and takes a restart.
        let admin_token = self.admin_token.and(config.broker.admin_token.as_deref()).map(AdminToken::new);
        let issuers = admin_token.map(|_| start_issuers(&config, &self.events)).transpose()?;
        let tls = self.certificates.as_mut().zip(config.tls.as_ref()).filter(|(old, new)| old.can_become(new));
        // This is the last step that can fail, and the first that changes anything.
        let has_tls = tls.map(|(certificates, table)| certificates.switch_to(table)).transpose()?.is_some();
        if let Some(mut issuers) = issuers {
            issuers.iter_mut().for_each(|issuer| issuer.inherit(&self.issuers));
            (self.issuers, self.admin_token) = (issuers, admin_token);
        }
        let is_applied = |key: &String| {
            has_tls && key.starts_with("tls.")
                || admin_token.is_some() && (key == "auth.admin_token_file" || key.starts_with("auth.jwt"))
        };
        Ok(self.started.changes_to(&Written::of(&config.written)).filter(|key| !is_applied(key)).collect())
    }

    fn trust(&self) -> Arc<Trust> {
        let issuers = self.issuers.iter().map(Issuer::keys).collect();
        let mut trust =
            Trust { issuers, admin_token: self.admin_token, reload_failures: self.failures, ..Trust::default() };
        self.certificates.iter().for_each(|certificates| certificates.describe(&mut trust));
        Arc::new(trust)
    }

    fn tell(&self, board: &Mutex<Board>) {
        let mut board = board.lock().unwrap_or_else(PoisonError::into_inner);
        board.trust = self.trust();
        board.cores.iter().for_each(|core| core.send(board.trust.clone()));
    }
}

fn log_reload(outcome: Result<Vec<String>, NodeError>) {
    match outcome {
        Ok(keys) if keys.is_empty() => tracing::info!("reloaded the settings"),
        Ok(keys) => tracing::warn!(keys = keys.join(", "), "reloaded the settings, but these changes need a restart"),
        Err(error) => {
            // An error in the file shows the line at fault, which may hold a secret.
            let cause = error.to_string().lines().filter(|line| !line.contains(" |")).collect::<Vec<_>>().join("; ");
            tracing::error!(cause, "the settings cannot be reloaded, so the old ones stay in use");
        }
    }
}

fn start_issuers(config: &Config, events: &Sender<Event>) -> Result<Vec<Issuer>, NodeError> {
    config.jwt.iter().map(|settings| Issuer::prepare(settings, config.insecure)?.start(events)).collect()
}

impl Watcher {
    /// Reads the issuers' key files, and starts to fetch the keys of the others. It does not wait for those.
    pub(crate) fn start(
        flags: &Flags,
        config: &Config,
        credentials: &Credentials,
        told: &Advertised,
    ) -> Result<Watcher, NodeError> {
        let (host, (sender, events)) = (split_host_port(&told.quic).map_or("", |(host, _)| host), mpsc::channel());
        let reloader = Reloader {
            flags: flags.clone(),
            started: Written::of(&config.written),
            certificates: config.tls.clone().map(|table| Certificates::new(table, credentials, host)),
            issuers: start_issuers(config, &sender)?,
            admin_token: config.broker.admin_token.as_deref().map(AdminToken::new),
            failures: 0,
            events: sender.clone(),
        };
        let board = Arc::new(Mutex::new(Board { trust: reloader.trust(), cores: Vec::new() }));
        let watcher = Watcher { board: board.clone(), events: sender };
        let thread = std::thread::Builder::new().name("reload".into());
        thread.spawn(move || reloader.run(&events, &board)).map_err(NodeError::system("watch the certificates"))?;
        Ok(watcher)
    }

    /// Has the settings read again. The log tells the outcome.
    pub(crate) fn reload(&self) {
        // The thread never ends.
        let _ = self.events.send(Event::Reload);
    }

    /// Gives this core's engine the trust now, and after each change.
    pub(crate) fn feed(&self, broker: &Broker) {
        let ((sender, mut changes), broker) = (mailbox(), broker.clone());
        let mut board = self.board.lock().unwrap_or_else(PoisonError::into_inner);
        broker.access().set_trust(board.trust.clone());
        board.cores.push(sender);
        spawn(async move {
            while let Some(trust) = changes.receive().await {
                broker.access().set_trust(trust);
            }
        });
    }
}
