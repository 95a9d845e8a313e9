//! The latest event of a key in a compacted topic, over HTTP.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use weirline_record::{Event, Limits, json};
use weirline_wire::{Code, Failure};

use crate::Error;
use crate::admin::topic_path;
use crate::cluster::Cluster;
use crate::discovery::{Discovery, on_thread};
use crate::request::cause_of;

const ANSWER_LIMIT_BYTES: u64 = 256 << 20;

/// A key's latest event, and where it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyEvent<E = cloudevents::Event> {
    pub event: E,
    pub partition: u32,
    pub offset: u64,
}

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    event: &'a RawValue,
    partition: u32,
    offset: u64,
}

pub(crate) async fn get(cluster: &Cluster, topic: &str, key: &str) -> Result<Option<KeyEvent<Event>>, Error> {
    if key.is_empty() {
        return Err(Error::Server(Failure::new(Code::InvalidRequest, "a key cannot be empty".to_owned())));
    }
    let escaped: String = key.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let path = format!("{}/keys/{escaped}", topic_path(topic)?);
    let ask_each = || {
        let (http, servers, path) = (cluster.discovery.clone(), cluster.servers(), path.clone());
        async move {
            let in_turn = move || {
                let mut answer = Err(Error::Closed);
                for server in servers {
                    answer = ask(&http, &format!("{server}{path}"));
                    if !answer.as_ref().is_err_and(Error::is_transient) {
                        break;
                    }
                }
                answer
            };
            on_thread(in_turn).await?
        }
    };
    cluster.patiently(ask_each).await
}

fn ask(http: &Discovery, url: &str) -> Result<Option<KeyEvent<Event>>, Error> {
    let failed = |error| Error::Unreachable(format!("no answer from {url:.200}: {error}"));
    let mut response = http.authorized(http.agent.get(url)).call().map_err(failed)?;
    let body = response.body_mut().with_config().limit(ANSWER_LIMIT_BYTES).read_to_vec().map_err(failed)?;
    if !response.status().is_success() {
        let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
        return if problem["code"] == "no_such_key" {
            Ok(None)
        } else {
            Err(cause_of(response.status().as_u16(), &problem))
        };
    }
    let Answer { event, partition, offset } =
        serde_json::from_slice(&body).map_err(|error| Error::Protocol(error.to_string()))?;
    let event = json::parse_event(event.get().as_bytes(), &Limits::FORMAT);
    Ok(Some(KeyEvent { event: event.map_err(|error| Error::Protocol(error.to_string()))?, partition, offset }))
}
