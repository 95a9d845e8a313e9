//! The entry point: a handle on one cluster, from which producers and consumers are made.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use weirline_record::{Event, EventRef, Limits};

use crate::agent::{Agent, AgentOptions};
use crate::cluster::Cluster;
use crate::events::{self, FoundEvents, ScheduledPage};
use crate::keys::{self, KeyEvent};
use crate::pool::ProducerPool;
use crate::worker::cause;
use crate::{
    Consumer, ConsumerOptions, Error, Identity, Member, Position, Producer, ProducerOptions, PublishError,
    RequestError, Worker, WorkerOptions, admin, convert, reach, request,
};

/// Where the cluster is, and who is asking.
#[derive(Clone)]
pub struct ClientOptions {
    /// The HTTP addresses of any nodes. One that answers is enough; the others are learnt from it.
    pub servers: Vec<String>,
    pub token: Option<String>,
    /// A file with the token, in place of `token`. Each connection reads it anew, so a JWT can be renewed there.
    pub token_file: Option<PathBuf>,
    /// With the admin token or a JWT of several tenants, the tenant to act in.
    pub tenant: Option<String>,
    /// A client certificate. The server looks at it only if there is no token.
    pub identity: Option<Identity>,
    /// PEM certificates that HTTPS and QUIC servers must chain to. Without them, HTTPS trusts the system's store, and
    /// QUIC the pins that `GET /v1/cluster` lists.
    pub ca_file: Option<PathBuf>,
    /// How long making a client, a producer or a consumer waits for a cluster that is not ready.
    pub connect_timeout: Duration,
    /// The largest UDP payload, from 1200 to 65000. Path discovery works up to it, and up to what the node accepts.
    pub mtu: u16,
}

impl ClientOptions {
    /// The defaults, for the node at this HTTP address.
    pub fn new(server: impl Into<String>) -> ClientOptions {
        ClientOptions {
            servers: vec![server.into()],
            token: None,
            token_file: None,
            tenant: None,
            identity: None,
            ca_file: None,
            connect_timeout: Duration::from_secs(15),
            mtu: weirline_transport::Mtu::DEFAULT,
        }
    }
}

impl Default for ClientOptions {
    fn default() -> ClientOptions {
        ClientOptions::new("http://127.0.0.1:7680")
    }
}

/// Leaves out the token.
impl fmt::Debug for ClientOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientOptions")
            .field("servers", &self.servers)
            .field("token_file", &self.token_file)
            .field("tenant", &self.tenant)
            .field("ca_file", &self.ca_file)
            .field("connect_timeout", &self.connect_timeout)
            .field("mtu", &self.mtu)
            .finish_non_exhaustive()
    }
}

/// A handle on a cluster. Clones share one UDP socket and the list of members.
#[derive(Clone)]
pub struct Client {
    pub(crate) cluster: Arc<Cluster>,
    producers: Arc<ProducerPool>,
}

impl Client {
    /// Learns the cluster's members. Fails at once if none of the servers can be reached.
    pub async fn connect(options: ClientOptions) -> Result<Client, Error> {
        Ok(Client { cluster: Cluster::discover(options).await?, producers: Arc::default() })
    }

    /// The members, as last learnt.
    pub fn members(&self) -> Vec<Member> {
        self.cluster.members()
    }

    /// Fails after about three seconds if the cluster answers over HTTP and not over QUIC, as where UDP is blocked.
    pub async fn check_quic(&self) -> Result<(), Error> {
        reach::check_quic(&self.cluster).await
    }

    /// Makes a topic, or changes the `settings` that are named, as `PUT /v1/topics/{topic}` does. Gives the topic.
    pub async fn create_topic(&self, topic: &str, settings: &impl Serialize) -> Result<Value, Error> {
        admin::put(&self.cluster, &admin::topic_path(topic)?, settings).await
    }

    /// The same for a subscription. A pattern such as `orders.*` in place of `topic` makes it one over many topics, and
    /// any pattern then finds it by its name, here and in the calls below.
    pub async fn create_subscription(
        &self,
        topic: &str,
        name: &str,
        settings: &impl Serialize,
    ) -> Result<Value, Error> {
        admin::put_subscription(&self.cluster, (topic, name), settings).await
    }

    /// Deletes a topic with its events and subscriptions, if it is there.
    pub async fn delete_topic(&self, topic: &str) -> Result<(), Error> {
        admin::delete(&self.cluster, &admin::topic_path(topic)?).await
    }

    /// Deletes a subscription with its dead letters, if it is there.
    pub async fn delete_subscription(&self, topic: &str, name: &str) -> Result<(), Error> {
        admin::delete_subscription(&self.cluster, topic, name).await
    }

    /// Holds the data of a topic's events of one type to a JSON Schema. Without `force`, a version that would refuse what
    /// the present one takes is a conflict. Gives the stored schema, with its `version`.
    pub async fn set_schema(
        &self,
        topic: &str,
        event_type: &str,
        schema: &impl Serialize,
        force: bool,
    ) -> Result<Value, Error> {
        admin::put(&self.cluster, &format!("{}?force={force}", admin::schema_path(topic, event_type)?), schema).await
    }

    /// Deletes a type's schema, if it is there.
    pub async fn delete_schema(&self, topic: &str, event_type: &str) -> Result<(), Error> {
        admin::delete(&self.cluster, &admin::schema_path(topic, event_type)?).await
    }

    /// Publishes one event and waits until it is durable. Calls for one topic share a [`Producer`] and its batches.
    pub async fn publish(&self, topic: &str, event: &cloudevents::Event) -> Result<Position, PublishError> {
        self.publish_raw(topic, cause::encode(event, &Limits::FORMAT).map_err(PublishError::Rejected)?.view()).await
    }

    /// As [`Client::publish`], for an encoded event.
    pub async fn publish_raw(&self, topic: &str, event: EventRef<'_>) -> Result<Position, PublishError> {
        self.producers.publish(&self.cluster, topic, event).await
    }

    /// The stored events with this `id`, from any source unless one is given.
    pub async fn find(&self, topic: &str, id: &str, source: Option<&str>) -> Result<FoundEvents, Error> {
        events::find(&self.cluster, topic, id, source).await
    }

    /// A page of the events that wait for their `deliverafter`. `after` is the `next` of the page before.
    pub async fn scheduled(&self, topic: &str, after: Option<&str>) -> Result<ScheduledPage, Error> {
        events::scheduled(&self.cluster, topic, after).await
    }

    /// Cancels a scheduled event. False if none was waiting, which may be the work of a try whose answer was lost.
    pub async fn cancel_scheduled(&self, topic: &str, source: &str, id: &str) -> Result<bool, Error> {
        events::cancel(&self.cluster, topic, source, id).await
    }

    /// The latest acknowledged event with this `partitionkey` in a compacted topic. `None` if there is none, or the key
    /// has been deleted.
    pub async fn get(&self, topic: &str, key: &str) -> Result<Option<KeyEvent>, Error> {
        let Some(KeyEvent { event, partition, offset }) = self.get_raw(topic, key).await? else { return Ok(None) };
        Ok(Some(KeyEvent { event: convert::from_raw(event.view())?, partition, offset }))
    }

    /// As [`Client::get`], for an encoded event.
    pub async fn get_raw(&self, topic: &str, key: &str) -> Result<Option<KeyEvent<Event>>, Error> {
        keys::get(&self.cluster, topic, key).await
    }

    /// A producer for an existing topic, with connections of its own.
    pub async fn producer(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        Producer::start(self.cluster.clone(), topic, options).await
    }

    /// A consumer of an existing subscription, with connections of its own.
    pub async fn consumer(&self, topic: &str, subscription: &str, options: ConsumerOptions) -> Result<Consumer, Error> {
        Consumer::start(self.cluster.clone(), topic, subscription, options).await
    }

    /// A worker of an existing subscription.
    pub async fn worker(&self, topic: &str, subscription: &str, options: WorkerOptions) -> Result<Worker, Error> {
        Worker::start(self.cluster.clone(), topic, subscription, options).await
    }

    /// A worker of an existing A2A agent.
    pub async fn agent(&self, name: &str, options: AgentOptions) -> Result<Agent, Error> {
        Agent::start(self.cluster.clone(), name, options).await
    }

    /// Publishes `event` as a request, and waits for the first event in its `replyto` topic whose `causationid` is its
    /// `id`. The timeout, of at most five minutes, runs from when the request is stored.
    pub async fn request(
        &self,
        topic: &str,
        event: &cloudevents::Event,
        timeout: Duration,
    ) -> Result<cloudevents::Event, RequestError> {
        let event = cause::encode(event, &Limits::FORMAT).map_err(PublishError::Rejected)?;
        let reply = self.request_raw(topic, event.view(), timeout).await?;
        convert::from_raw(reply.view()).map_err(RequestError::Unanswered)
    }

    /// As [`Client::request`], for encoded events.
    pub async fn request_raw(
        &self,
        topic: &str,
        event: EventRef<'_>,
        timeout: Duration,
    ) -> Result<Event, RequestError> {
        request::request(&self.cluster, topic, event, timeout).await
    }

    /// Publishes `reply` to the `replyto` topic of `request`, with its `causationid` set, and waits until it is durable.
    pub async fn reply(&self, request: EventRef<'_>, reply: &cloudevents::Event) -> Result<(), PublishError> {
        self.reply_raw(request, cause::encode(reply, &Limits::FORMAT).map_err(PublishError::Rejected)?.view()).await
    }

    /// As [`Client::reply`], for an encoded event.
    pub async fn reply_raw(&self, request: EventRef<'_>, reply: EventRef<'_>) -> Result<(), PublishError> {
        request::reply(&self.cluster, request, reply).await
    }
}
