//! Making and deleting topics and subscriptions, over HTTP. Each call may be repeated, so it tries every node in turn.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use weirline_wire::{Code, Failure};

use crate::Error;
use crate::cluster::Cluster;
use crate::discovery::{Discovery, on_thread};
use crate::request::cause_of;

const ANSWER_LIMIT_BYTES: u64 = 32 << 20;

/// A name may be anybody's text, and must not lead to another route.
fn checked<'a>(kind: &str, name: &'a str) -> Result<&'a str, Error> {
    let in_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(in_name) {
        return Ok(name);
    }
    Err(Error::Server(Failure::new(Code::InvalidRequest, format!("{name:.200?} is not a valid {kind} name"))))
}

pub(crate) fn topic_path(topic: &str) -> Result<String, Error> {
    Ok(format!("/v1/topics/{}", checked("topic", topic)?))
}

pub(crate) fn schema_path(topic: &str, event_type: &str) -> Result<String, Error> {
    // A proxy would take dots alone, even escaped, for a step along the path.
    if event_type.bytes().all(|byte| byte == b'.') {
        return Err(Error::Server(Failure::new(
            Code::InvalidRequest,
            format!("{event_type:.200?} can have no schema"),
        )));
    }
    Ok(format!("{}/schemas/{}", topic_path(topic)?, utf8_percent_encode(event_type, NON_ALPHANUMERIC)))
}

/// A pattern in place of the topic names a subscription over many.
fn subscription_path(topic: &str, name: &str) -> Result<String, Error> {
    if topic.contains('*') {
        return Ok(format!("/v1/subscriptions/{}", checked("subscription", name)?));
    }
    Ok(format!("{}/subscriptions/{}", topic_path(topic)?, checked("subscription", name)?))
}

pub(crate) async fn put(cluster: &Cluster, path: &str, settings: &impl Serialize) -> Result<Value, Error> {
    let body = serde_json::to_vec(settings).map_err(|error| Error::Options(format!("unusable settings: {error}")))?;
    cluster.patiently(|| try_each_node(cluster, path, Some(&body))).await
}

pub(crate) async fn put_subscription(
    cluster: &Cluster,
    (topic, name): (&str, &str),
    settings: &impl Serialize,
) -> Result<Value, Error> {
    let path = subscription_path(topic, name)?;
    if !topic.contains('*') {
        return put(cluster, &path, settings).await;
    }
    let members = serde_json::to_value(settings).and_then(serde_json::from_value::<Map<String, Value>>);
    let mut members = members.map_err(|error| Error::Options(format!("unusable settings: {error}")))?;
    members.insert("topics".to_owned(), topic.into());
    put(cluster, &path, &members).await
}

/// One of this name over other topics is not the one that is meant. A plain `*` stands for any pattern.
pub(crate) async fn delete_subscription(cluster: &Cluster, topic: &str, name: &str) -> Result<(), Error> {
    let path = subscription_path(topic, name)?;
    if topic.contains('*') && topic != "*" {
        match get::<Pattern>(cluster, &path).await {
            Ok(found) if found.topics == topic => {}
            Err(error) if error.code() != Some(Code::NotFound) => return Err(error),
            _ => return Ok(()),
        }
    }
    delete(cluster, &path).await
}

#[derive(serde::Deserialize)]
struct Pattern {
    topics: String,
}

/// What is not there counts as deleted, since an earlier try may have done it.
pub(crate) async fn delete(cluster: &Cluster, path: &str) -> Result<(), Error> {
    match delete_existing(cluster, path).await {
        Err(error) if error.code() != Some(Code::NotFound) => Err(error),
        _ => Ok(()),
    }
}

pub(crate) async fn delete_existing(cluster: &Cluster, path: &str) -> Result<(), Error> {
    cluster.patiently(|| try_each_node(cluster, path, None)).await.map(drop)
}

pub(crate) async fn get<T: DeserializeOwned>(cluster: &Cluster, path: &str) -> Result<T, Error> {
    cluster.patiently(|| get_from_any_node(cluster, path)).await
}

async fn get_from_any_node<T: DeserializeOwned>(cluster: &Cluster, path: &str) -> Result<T, Error> {
    let mut failure = Error::Closed;
    for server in cluster.servers() {
        match cluster.discovery.get(server, path).await {
            Err(error) if error.is_transient() => failure = error,
            answer => return answer,
        }
    }
    Err(failure)
}

async fn try_each_node(cluster: &Cluster, path: &str, body: Option<&[u8]>) -> Result<Value, Error> {
    let mut answer = Err(Error::Closed);
    for server in cluster.servers() {
        let (http, url, body) = (cluster.discovery.clone(), format!("{server}{path}"), body.map(<[u8]>::to_vec));
        answer = on_thread(move || exchange(&http, &url, body)).await?;
        if !answer.as_ref().is_err_and(Error::is_transient) {
            break;
        }
    }
    answer
}

/// A PUT of `body`, or without one a DELETE.
fn exchange(http: &Discovery, url: &str, body: Option<Vec<u8>>) -> Result<Value, Error> {
    let failed = |error| Error::Unreachable(format!("no answer from {url}: {error}"));
    let sent = match body {
        Some(body) => http.authorized(http.agent.put(url)).content_type("application/json").send(body),
        None => http.authorized(http.agent.delete(url)).call(),
    };
    let mut response = sent.map_err(failed)?;
    let answer = response.body_mut().with_config().limit(ANSWER_LIMIT_BYTES).read_to_vec().map_err(failed)?;
    let answer = serde_json::from_slice(&answer).unwrap_or_default();
    if response.status().is_success() { Ok(answer) } else { Err(cause_of(response.status().as_u16(), &answer)) }
}
