//! One issuer's keys: those of a file that is watched, or those that a thread of its own fetches.
//!
//! A stranger can present any number of JWTs with unknown keys, so all who ask share the next fetch, and fetches are
//! [`PAUSE`] apart.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use weirline_broker::{JwtKeys, JwtSettings, KeyFetch};

use super::Event;
use super::discovery::Discovery;
use crate::NodeError;
use crate::config::read_text;
use crate::watched::Watched;

const PAUSE: Duration = Duration::from_secs(2);
const RETRY_WAIT: Duration = Duration::from_secs(10);
/// Failures in a row that are more than a passing one.
const LASTING_FAILURES: u32 = 3;
/// Keys that could not be confirmed for this long may have been withdrawn, and are dropped.
const KEPT_UNCONFIRMED: Duration = Duration::from_secs(24 * 3600);
const NO_KEYS: &str = r#"{"keys": []}"#;
const KEYS_FILE: &str = "auth.jwt.keys_file";

/// Numbers the fetches of all issuers as they start, so that a number keeps its meaning through a reload.
static ROUNDS: AtomicU64 = AtomicU64::new(0);

/// The outcome of one fetch.
pub(super) struct Fetched {
    /// Tells this thread from one that a reload has replaced.
    thread: std::thread::ThreadId,
    round: u64,
    text: Result<String, String>,
}

/// An issuer whose settings and files can be used.
pub(super) enum Prepared {
    File(Issuer),
    Remote(JwtSettings, Discovery),
}

pub(super) struct Issuer {
    settings: JwtSettings,
    keys: Arc<JwtKeys>,
    source: Source,
}

enum Source {
    File(Watched<String>),
    Remote(Remote),
}

struct Remote {
    thread: std::thread::ThreadId,
    progress: KeyFetch,
    /// The last good key set, and when it was fetched.
    last: Option<(String, Instant)>,
    failures: u32,
}

impl Remote {
    fn keys(&self, settings: &JwtSettings) -> Arc<JwtKeys> {
        let fresh = self.last.as_ref().filter(|(_, fetched_at)| fetched_at.elapsed() < KEPT_UNCONFIRMED);
        let keys = JwtKeys::parse(settings, fresh.map_or(NO_KEYS, |(text, _)| text));
        Arc::new(keys.expect("only a key set that can be read is kept").fetched(self.progress.clone()))
    }
}

fn parse_file(settings: &JwtSettings, path: &Path, text: &str) -> Result<Arc<JwtKeys>, NodeError> {
    JwtKeys::parse(settings, text).map(Arc::new).map_err(|cause| NodeError::file(KEYS_FILE, path, cause))
}

impl Prepared {
    /// The thread that fetches ends once the issuer and all its keys have been dropped.
    pub(super) fn start(self, events: &Sender<Event>) -> Result<Issuer, NodeError> {
        let (settings, discovery) = match self {
            Prepared::File(issuer) => return Ok(issuer),
            Prepared::Remote(settings, discovery) => (settings, discovery),
        };
        let ((wake, asked), events) = (mpsc::sync_channel(1), events.clone());
        let refresh = Duration::from_millis(settings.refresh_ms);
        let thread = std::thread::Builder::new().name("issuer".into());
        let thread = thread.spawn(move || keep_fetching(&discovery, refresh, &asked, &events));
        let thread = thread.map_err(NodeError::system("start to fetch an issuer's keys"))?.thread().id();
        let ask = Arc::new(move || {
            let round = ROUNDS.load(Ordering::SeqCst) + 1;
            // If the channel is full, a fetch is yet to start.
            let _ = wake.try_send(());
            round
        });
        let remote = Remote { thread, progress: KeyFetch { round: 0, succeeded: false, ask }, last: None, failures: 0 };
        Ok(Issuer { keys: remote.keys(&settings), settings, source: Source::Remote(remote) })
    }
}

fn keep_fetching(discovery: &Discovery, refresh: Duration, asked: &Receiver<()>, events: &Sender<Event>) {
    loop {
        let round = ROUNDS.fetch_add(1, Ordering::SeqCst) + 1;
        let text = discovery.fetch_keys();
        let wait = if text.is_ok() { refresh } else { RETRY_WAIT.min(refresh) };
        let _ = events.send(Event::Fetched(Fetched { thread: std::thread::current().id(), round, text }));
        std::thread::sleep(PAUSE.min(wait));
        if asked.recv_timeout(wait.saturating_sub(PAUSE)) == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

impl Issuer {
    /// `insecure` allows keys to be fetched over plain HTTP from outside the loopback range.
    pub(super) fn prepare(settings: &JwtSettings, insecure: bool) -> Result<Prepared, NodeError> {
        let Some(path) = &settings.keys_file else {
            return Ok(Prepared::Remote(settings.clone(), Discovery::new(settings, insecure)?));
        };
        let text = read_text(KEYS_FILE, path)?;
        let keys = parse_file(settings, path, &text)?;
        Ok(Prepared::File(Issuer { settings: settings.clone(), keys, source: Source::File(Watched::new(text)) }))
    }

    pub(super) fn keys(&self) -> Arc<JwtKeys> {
        self.keys.clone()
    }

    /// Starts from the keys that were fetched for the same issuer before a reload, so that nobody is turned away.
    pub(super) fn inherit(&mut self, earlier: &[Issuer]) {
        let Issuer { settings, keys, source } = self;
        let same = earlier.iter().find(|old| old.settings.issuer == settings.issuer);
        if let (Source::Remote(remote), Some(Source::Remote(old))) = (source, same.map(|old| &old.source)) {
            remote.last.clone_from(&old.last);
            *keys = remote.keys(settings);
        }
    }

    /// Looks at the key file once, if there is one, and says whether new keys were put in use.
    pub(super) fn poll(&mut self) -> Result<bool, String> {
        let Issuer { settings, keys, source } = self;
        let (Source::File(watched), Some(path)) = (source, &settings.keys_file) else { return Ok(false) };
        watched.poll(read_text(KEYS_FILE, path), |text| parse_file(settings, path, text).map(|new| *keys = new))
    }

    pub(super) fn has_asked_for(&self, fetched: &Fetched) -> bool {
        matches!(&self.source, Source::Remote(remote) if remote.thread == fetched.thread)
    }

    pub(super) fn keeps_failing(&self) -> bool {
        matches!(&self.source, Source::Remote(remote) if remote.failures >= LASTING_FAILURES)
    }

    pub(super) fn take(&mut self, fetched: Fetched) {
        let Issuer { settings, keys, source: Source::Remote(remote) } = self else { return };
        let issuer = settings.issuer.as_str();
        (remote.progress.round, remote.progress.succeeded) = (fetched.round, fetched.text.is_ok());
        match fetched.text {
            Ok(text) => {
                if remote.failures > 0 || remote.last.as_ref().is_none_or(|(last, _)| *last != text) {
                    tracing::info!(issuer, "fetched the issuer's keys");
                }
                (remote.last, remote.failures) = (Some((text, Instant::now())), 0);
            }
            Err(cause) => {
                remote.failures += 1;
                if remote.failures.is_power_of_two() {
                    tracing::warn!(issuer, cause, "cannot fetch the issuer's keys; those known stay in use for a day");
                }
            }
        }
        *keys = remote.keys(settings);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_were_not_confirmed_for_a_day_are_dropped() {
        let text = r#"{"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": "marked", "x": "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"}]}"#;
        let has_key = |age| {
            let progress = KeyFetch { round: 1, succeeded: false, ask: Arc::new(|| 2) };
            let last = Some((text.to_owned(), Instant::now() - age));
            let remote = Remote { thread: std::thread::current().id(), progress, last, failures: 9 };
            format!("{:?}", remote.keys(&JwtSettings::default())).contains("marked")
        };
        assert_eq!([has_key(KEPT_UNCONFIRMED / 2), has_key(KEPT_UNCONFIRMED)], [true, false]);
    }
}
