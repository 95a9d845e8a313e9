//! Rereads the certificate files and the JWT keys while the node runs.
//!
//! It compares their content twice a second, so it depends on no notification and on no time stamp. New content is
//! used once it has been read twice alike, which lets a copy of several files finish. If it cannot be used, the old
//! stays in use.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use weirline_core::{Advertised, Engine, JwtKeys, JwtSettings, Trust};
use weirline_io::{Mailbox, mailbox, spawn};

use super::Credentials;
use super::live::Live;
use super::material::{Material, Source, Sources};
use crate::NodeError;
use crate::config::{Config, TlsTable};
use crate::peer::split_host_port;

const INTERVAL: Duration = Duration::from_millis(500);

/// The latest trust, and the cores that are told of the next.
struct Board {
    trust: Arc<Trust>,
    cores: Vec<Mailbox<Arc<Trust>>>,
}

pub(crate) struct Watcher(Arc<Mutex<Board>>);

/// Some files that change together.
struct Watched<T> {
    in_use: T,
    last_read: Option<Result<T, String>>,
    /// Whether the failure of `last_read` has been reported.
    reported: bool,
}

impl<T: Clone + PartialEq> Watched<T> {
    fn new(in_use: T) -> Watched<T> {
        Watched { in_use, last_read: None, reported: false }
    }

    /// Hands new and steady content to `take`, and says whether it was taken. A failure is given once, but tried
    /// again: a certificate may only not be valid yet.
    fn poll(
        &mut self,
        read: Result<T, NodeError>,
        take: impl FnOnce(&T) -> Result<(), NodeError>,
    ) -> Result<bool, String> {
        let read = read.map_err(|error| error.to_string());
        if self.last_read.replace(read.clone()).as_ref() != Some(&read) {
            self.reported = false;
            return Ok(false);
        }
        let taken = match read {
            Ok(content) if self.in_use == content => return Ok(false),
            Ok(content) => take(&content).map(|()| self.in_use = content).map_err(|error| error.to_string()),
            Err(cause) => Err(cause),
        };
        match taken {
            Err(_) if std::mem::replace(&mut self.reported, true) => Ok(false),
            taken => taken.map(|()| true),
        }
    }
}

struct Reloader {
    tls: Option<(TlsTable, Watched<Sources>)>,
    jwt: Option<(JwtSettings, Watched<Source>)>,
    credentials: Credentials,
    host: String,
    trust: Trust,
}

fn read_keys(settings: &JwtSettings) -> Result<Source, NodeError> {
    Source::read("auth.jwt.keys_file", &settings.keys_file)
}

fn parse_keys(settings: &JwtSettings, source: &Source) -> Result<Arc<JwtKeys>, NodeError> {
    JwtKeys::parse(settings, &source.text).map(Arc::new).map_err(|cause| source.fault(cause))
}

/// Puts new material in use, unless others would refuse it. A defect of its names or authority that the old one has
/// too is how the operator wants it.
fn replace(live: &Live, sources: &Sources, host: &str) -> Result<(), NodeError> {
    let (new, old) = (Material::parse(sources)?, live.get());
    let ([dates, names, authority], [_, old_names, old_authority]) = (new.defects(host), old.defects(host));
    let dates = dates.filter(|_| new.certified.cert != old.certified.cert);
    let defect = dates.or(names.filter(|_| old_names.is_none())).or(authority.filter(|_| old_authority.is_none()));
    if let Some(defect) = defect {
        return Err(sources.certificate.fault(defect));
    }
    live.set(new);
    Ok(())
}

impl Reloader {
    /// Looks at the files once, and says whether the trust has changed.
    fn poll(&mut self) -> bool {
        let Reloader { tls, jwt, credentials, host, trust } = self;
        let certificates = tls.as_mut().map(|(table, watched)| {
            ("certificates", watched.poll(Sources::read(table), |sources| replace(&credentials.live, sources, host)))
        });
        let keys = jwt.as_mut().map(|(settings, watched)| {
            let take = |source: &Source| parse_keys(settings, source).map(|keys| trust.jwt_keys = Some(keys));
            ("JWT keys", watched.poll(read_keys(settings), take))
        });
        let mut changed = false;
        for (files, outcome) in certificates.into_iter().chain(keys) {
            changed |= outcome != Ok(false);
            match outcome {
                Ok(true) => tracing::info!(files, "reloaded"),
                Ok(false) => {}
                Err(cause) => {
                    trust.reload_failures += 1;
                    tracing::error!(files, cause, "the changed files cannot be used, so the old ones stay in use");
                }
            }
        }
        changed
    }

    fn trust(&self) -> Arc<Trust> {
        let mut trust = self.trust.clone();
        if self.tls.is_some() {
            trust.certificate_sha256 = Some(self.credentials.pin());
            trust.certificate_expiry = self.credentials.live.get().expiry();
        }
        Arc::new(trust)
    }
}

impl Watcher {
    /// Reads the JWT keys, and starts a thread if there is any file to watch.
    pub(crate) fn start(config: &Config, credentials: &Credentials, told: &Advertised) -> Result<Watcher, NodeError> {
        let host = split_host_port(&told.quic).map_or("", |(host, _)| host).to_owned();
        let mut reloader = Reloader {
            tls: config.tls.clone().map(|table| (table, Watched::new(credentials.sources.clone()))),
            jwt: None,
            credentials: credentials.clone(),
            host,
            trust: Trust::default(),
        };
        if let Some(settings) = &config.jwt {
            let source = read_keys(settings)?;
            reloader.trust.jwt_keys = Some(parse_keys(settings, &source)?);
            reloader.jwt = Some((settings.clone(), Watched::new(source)));
        }
        for defect in credentials.live.get().defects(&reloader.host).iter().flatten().filter(|_| config.tls.is_some()) {
            tracing::warn!(defect, "tls.certificate_file may be refused");
        }
        let board = Arc::new(Mutex::new(Board { trust: reloader.trust(), cores: Vec::new() }));
        let watcher = Watcher(board.clone());
        let watch = move || {
            while reloader.tls.is_some() || reloader.jwt.is_some() {
                std::thread::sleep(INTERVAL);
                if reloader.poll() {
                    let mut board = board.lock().unwrap_or_else(PoisonError::into_inner);
                    board.trust = reloader.trust();
                    board.cores.iter().for_each(|core| core.send(board.trust.clone()));
                }
            }
        };
        std::thread::Builder::new()
            .name("reload".into())
            .spawn(watch)
            .map_err(NodeError::system("watch the certificates"))?;
        Ok(watcher)
    }

    /// Gives this core's engine the trust now, and after each change.
    pub(crate) fn feed(&self, engine: &Engine) {
        let ((sender, mut changes), engine) = (mailbox(), engine.clone());
        let mut board = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        engine.set_trust(board.trust.clone());
        board.cores.push(sender);
        spawn(async move {
            while let Some(trust) = changes.receive().await {
                engine.set_trust(trust);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_taken_once_it_is_steady_and_a_failure_is_reported_once() {
        let mut watched = Watched::new("old");
        let mut poll = |content, usable: bool| {
            watched.poll(Ok(content), |_| if usable { Ok(()) } else { Err(NodeError::Settings("bad".into())) })
        };
        for content in ["old", "old", "half", "new"] {
            assert_eq!(poll(content, true), Ok(false));
        }
        assert_eq!([poll("new", false), poll("new", false)], [Err("bad".into()), Ok(false)]);
        assert_eq!([poll("new", true), poll("new", true)], [Ok(true), Ok(false)]);
    }
}
