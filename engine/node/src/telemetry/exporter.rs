//! Sends spans to a collector over OTLP/HTTP, from a thread of its own. A core only offers a span to a bounded queue,
//! so a slow or dead collector costs spans and nothing else.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use ureq::http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use weirline_broker::{Broker, Report, Span};
use weirline_record::NodeId;

use super::otlp;
use crate::NodeError;
use crate::config::OtlpTable;
use crate::tls::outbound;

const QUEUE_SPANS: usize = 8_192;
const REQUEST_SPANS: usize = 512;
/// How long a span waits for others to share its request.
const GATHER: Duration = Duration::from_millis(200);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const RETRY_WAITS: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const FLUSH_WAIT: Duration = Duration::from_secs(2);
const ANSWER_BYTES: u64 = 64 << 10;
const PATH: &str = "/v1/traces";

static EXPORTED: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Item {
    Span(Box<Span>),
    /// Dropped once the spans before it have been dealt with.
    Flush(mpsc::Sender<()>),
}

pub(crate) struct Exporter {
    queue: SyncSender<Item>,
    ratio: f64,
}

struct Collector {
    agent: ureq::Agent,
    url: Uri,
    headers: HeaderMap,
    node: NodeId,
}

struct Failure {
    cause: String,
    /// The least wait before another try, if one is allowed.
    retry_after: Option<Duration>,
}

impl Exporter {
    pub(crate) fn start(table: &OtlpTable, node: NodeId) -> Result<Exporter, NodeError> {
        let ratio = table.sample_ratio.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&ratio) {
            return Err(NodeError::Settings("otlp.sample_ratio must be from 0 to 1".into()));
        }
        let (collector, (queue, items)) = (Collector::new(table, node)?, mpsc::sync_channel(QUEUE_SPANS));
        let thread = std::thread::Builder::new().name("otlp".into());
        thread.spawn(move || collector.serve(&items)).map_err(NodeError::system("start the span exporter"))?;
        Ok(Exporter { queue, ratio })
    }

    pub(super) fn attach(&self, broker: &Broker) {
        let queue = self.queue.clone();
        broker.export_spans(self.ratio, move |span| {
            if queue.try_send(Item::Span(Box::new(span))).is_err() {
                DROPPED.fetch_add(1, Relaxed);
            }
        });
    }

    /// Waits, briefly, for the spans so far to be sent.
    pub(crate) fn flush(&self) {
        let (done, sent) = mpsc::channel();
        if self.queue.try_send(Item::Flush(done)).is_ok() {
            let _ = sent.recv_timeout(FLUSH_WAIT);
        }
    }
}

pub(super) fn report(out: &mut Report) {
    out.counter("exported_spans", "Spans that the collector took").add(EXPORTED.load(Relaxed));
    out.counter("dropped_spans", "Spans that found the queue full or that the collector did not take")
        .add(DROPPED.load(Relaxed));
}

impl Collector {
    fn new(table: &OtlpTable, node: NodeId) -> Result<Collector, NodeError> {
        let base = table.endpoint.trim().trim_end_matches('/').trim_end_matches(PATH);
        let is_usable = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.path().ends_with(PATH);
        let url = format!("{base}{PATH}").parse().ok().filter(is_usable).ok_or_else(|| {
            NodeError::Settings(
                "otlp.endpoint must be a collector's HTTP address, such as http://127.0.0.1:4318".into(),
            )
        })?;
        let mut headers = HeaderMap::new();
        for (name, value) in &table.headers {
            // The value may be a secret, so the error leaves it out.
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.ok_or_else(|| NodeError::Settings(format!("otlp.headers: {name:?} is not a valid header")))?;
            headers.insert(name, value);
        }
        headers.insert("content-type", HeaderValue::from_static("application/json"));
        let tls = outbound::trusting("otlp.ca_file", table.ca_file.as_deref())?;
        let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(REQUEST_LIMIT));
        // The headers are for this address alone, so no redirect is followed and no proxy is used.
        let agent = config.http_status_as_error(false).max_redirects(0).proxy(None).build().into();
        Ok(Collector { agent, url, headers, node })
    }

    fn serve(&self, items: &Receiver<Item>) {
        let mut failing = false;
        while let Ok(first) = items.recv() {
            let (mut spans, mut flush, until) = (Vec::new(), None, Instant::now() + GATHER);
            let more = std::iter::from_fn(|| items.recv_timeout(until.saturating_duration_since(Instant::now())).ok());
            for item in std::iter::once(first).chain(more).take(REQUEST_SPANS) {
                match item {
                    Item::Span(span) => spans.push(*span),
                    Item::Flush(done) => {
                        flush = Some(done);
                        break;
                    }
                }
            }
            if !spans.is_empty() {
                let (outcome, count) = (self.export(&spans), spans.len() as u64);
                let lost = outcome.as_ref().map_or(count, |&rejected| rejected.min(count));
                EXPORTED.fetch_add(count - lost, Relaxed);
                DROPPED.fetch_add(lost, Relaxed);
                match (&outcome, std::mem::replace(&mut failing, outcome.is_err())) {
                    (Err(cause), false) => tracing::warn!(cause, "spans are dropped until the collector takes them"),
                    (Ok(_), true) => tracing::info!("the collector takes spans again"),
                    _ => {}
                }
            }
            drop(flush);
        }
    }

    /// Gives the number of spans that the collector refused.
    fn export(&self, spans: &[Span]) -> Result<u64, String> {
        let (body, mut waits) = (otlp::request(self.node, spans).to_string(), RETRY_WAITS.into_iter());
        loop {
            let failure = match self.post(&body) {
                Ok(rejected) => return Ok(rejected),
                Err(failure) => failure,
            };
            let Some((asked, wait)) = failure.retry_after.zip(waits.next()) else { return Err(failure.cause) };
            std::thread::sleep(wait.mul_f64(0.75 + fastrand::f64() / 2.0).max(asked).min(LONGEST_WAIT));
        }
    }

    fn post(&self, body: &str) -> Result<u64, Failure> {
        let mut request = Request::new(body);
        *request.method_mut() = ureq::http::Method::POST;
        (*request.uri_mut(), *request.headers_mut()) = (self.url.clone(), self.headers.clone());
        let unreachable = |error: ureq::Error| Failure { cause: error.to_string(), retry_after: Some(Duration::ZERO) };
        let (head, mut answer) = self.agent.run(request).map_err(unreachable)?.into_parts();
        let text = answer.with_config().limit(ANSWER_BYTES).read_to_string().unwrap_or_default();
        if head.status.is_success() {
            return Ok(otlp::rejected(&text));
        }
        let asked = head.headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let may_retry = matches!(head.status.as_u16(), 429 | 502..=504);
        let retry_after = may_retry.then(|| Duration::from_secs(asked.unwrap_or(0)));
        Err(Failure { cause: format!("it answered {}", head.status), retry_after })
    }
}
