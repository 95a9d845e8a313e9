//! A client of one group. It lives outside the nodes, and finds the coordinator as Kafka's clients do.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use weirline_broker::{Code, Context, Credentials, TopicRequest};
use weirline_groups::{
    Committed, GroupError, Groups, Heartbeat, HeartbeatAnswer, Identity, JOINING, Join, Joined, Membership, Place, Sync,
};
use weirline_record::{Address, CoreId, PartitionId};
use weirline_sim::{Cluster, World};

pub const SESSION: Duration = Duration::from_secs(3);
pub const REBALANCE: Duration = Duration::from_secs(5);
pub const PARTITIONS: u32 = 6;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// With the topic `t`.
pub fn world(seed: u64, nodes: u32) -> World {
    let world = builder(seed, nodes);
    put_topic(&world, "t");
    world
}

/// With no topic.
pub fn builder(seed: u64, nodes: u32) -> World {
    let builder = World::builder(seed).nodes(nodes).cores(2).settings(|settings| {
        settings.groups.session_timeout_ms = SESSION.as_millis() as u32;
        (settings.groups.initial_delay_ms, settings.groups.retention_ms) = (100, 40_000);
    });
    builder.start()
}

#[track_caller]
pub fn put_topic(world: &World, name: &'static str) {
    let request = TopicRequest { partitions: Some(PARTITIONS), ..TopicRequest::default() };
    world.call(1, 0, async move |broker, context| broker.topics().put(&context, name, request).await).unwrap();
}

#[track_caller]
pub fn run<T>(world: &World, work: impl Future<Output = T>) -> T {
    let (mut work, mut output) = (pin!(work), None);
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    world.wait_for("a client", || {
        if let std::task::Poll::Ready(done) = work.as_mut().poll(&mut context) {
            output = Some(done);
        }
        output.is_some()
    });
    output.expect("it was waited for")
}

pub fn place(topic: &str, partition: u32) -> Place {
    Place { topic: topic.into(), partition: PartitionId(partition) }
}

pub fn at(offset: i64) -> Committed {
    Committed { offset, leader_epoch: Some(7), metadata: format!("at {offset}"), is_copy: false }
}

pub fn who(member: &str) -> Identity {
    Identity { member: member.to_owned(), instance: None }
}

pub fn join(member: &str) -> Join {
    Join {
        who: who(member),
        session_timeout_ms: SESSION.as_millis() as u32,
        rebalance_timeout_ms: REBALANCE.as_millis() as u32,
        protocol_type: "consumer".into(),
        protocols: vec![("range".into(), Bytes::from_static(b"t"))],
        topics: ["t".to_owned()].into(),
        ..Join::default()
    }
}

/// With all that a client sends when it joins, or after an error.
pub fn beat(member: &str, epoch: i32) -> Heartbeat {
    Heartbeat {
        who: who(member),
        epoch,
        rebalance_timeout_ms: Some(REBALANCE.as_millis() as u32),
        topics: Some(["t".to_owned()].into()),
        owned: (epoch == JOINING).then(Default::default),
        ..Heartbeat::default()
    }
}

pub fn is_transient<T>(answer: &Result<T, GroupError>) -> bool {
    match answer {
        Err(GroupError::Problem(problem)) => problem.code == Code::Unavailable,
        answer => matches!(answer, Err(GroupError::NotCoordinator)),
    }
}

#[derive(Clone)]
pub struct Client {
    pub cluster: Cluster,
    pub group: &'static str,
    pub token: Option<String>,
    /// Whether it repeats a request that may pass.
    pub retries: bool,
    pub coordinator: Rc<Cell<Option<Address>>>,
}

impl Client {
    pub fn new(cluster: &Cluster, group: &'static str) -> Client {
        Client { cluster: cluster.clone(), group, token: None, retries: true, coordinator: Rc::default() }
    }

    pub async fn ask_at<T: 'static>(
        &self,
        core: Address,
        request: impl AsyncFnOnce(Groups, Context, &'static str) -> Result<T, GroupError> + 'static,
    ) -> Result<T, GroupError> {
        let services = self.cluster.node(core.node.0).services(core.core.0).ok_or(GroupError::NotCoordinator)?;
        let (token, group) = (self.token.clone(), self.group);
        let task = self.cluster.spawn_on(core.node.0, core.core.0, async move |broker, _| {
            let credentials = Credentials { token: token.as_deref(), ..Credentials::default() };
            request(services.groups, broker.access().admit_when_known(credentials).await?, group).await
        });
        match select(task, pin!(self.cluster.sleep(REQUEST_TIMEOUT))).await {
            Either::Left((Some(answer), _)) => answer,
            _ => Err(GroupError::NotCoordinator),
        }
    }

    pub async fn find(&self) -> Result<Address, GroupError> {
        if let Some(known) = self.coordinator.get() {
            return Ok(known);
        }
        let mut nodes = self.cluster.nodes();
        nodes.retain(|node| node.is_up() && !node.is_paused());
        let node = self.cluster.random().choice(nodes).ok_or(GroupError::NotCoordinator)?.id();
        let find = async |groups: Groups, context: Context, group: &'static str| {
            groups.members.find_coordinator(&context, group).await
        };
        self.ask_at(Address { node, core: CoreId(0) }, find).await.inspect(|&found| self.coordinator.set(Some(found)))
    }

    pub async fn ask<T: 'static>(
        &self,
        request: impl AsyncFnOnce(Groups, Context, &'static str) -> Result<T, GroupError> + Clone + 'static,
    ) -> Result<T, GroupError> {
        loop {
            let answer = async { self.ask_at(self.find().await?, request.clone()).await }.await;
            if !is_transient(&answer) {
                return answer;
            }
            self.coordinator.set(None);
            self.cluster.sleep(Duration::from_millis(50)).await;
            if !self.retries {
                return answer;
            }
        }
    }

    pub async fn join(&self, join: Join) -> Result<Joined, GroupError> {
        self.ask(async move |groups, context, group| groups.members.join(&context, group, join).await).await
    }

    pub async fn sync(&self, joined: &Joined, assignments: Vec<(String, Bytes)>) -> Result<Bytes, GroupError> {
        let sync = Sync { who: who(&joined.member), generation: joined.generation, assignments, ..Sync::default() };
        let synced = self.ask(async move |groups, context, group| groups.members.sync(&context, group, sync).await);
        Ok(synced.await?.assignment)
    }

    pub async fn renew(&self, who: Identity, generation: i32) -> Result<(), GroupError> {
        self.ask(async move |groups, context, group| groups.members.renew(&context, group, &who, generation).await)
            .await
    }

    pub async fn leave(&self, who: Identity) -> Result<(), GroupError> {
        self.ask(async move |groups, context, group| groups.members.leave(&context, group, vec![who]).await?.remove(0))
            .await
    }

    pub async fn heartbeat(&self, beat: Heartbeat) -> Result<HeartbeatAnswer, GroupError> {
        self.ask(async move |groups, context, group| groups.members.heartbeat(&context, group, beat).await).await
    }

    pub async fn commit(
        &self,
        member: &str,
        generation: i32,
        place: Place,
        committed: Committed,
    ) -> Result<(), GroupError> {
        let (who, commits) = (who(member), vec![(place, committed)]);
        self.ask(async move |groups, context, group| {
            groups.offsets.commit(&context, group, (&who, generation), commits).await?.remove(0)
        })
        .await
    }

    pub async fn commits(&self) -> Result<Vec<(Place, Committed)>, GroupError> {
        self.ask(async |groups, context, group| groups.offsets.fetch_all(&context, group, None).await).await
    }

    pub async fn describe(&self) -> Result<Membership, GroupError> {
        let described = self.ask(async |groups, context, group| groups.directory.describe(&context, group).await);
        Ok(described.await?.membership)
    }

    pub async fn delete(&self) -> Result<(), GroupError> {
        self.ask(async |groups, context, group| groups.directory.delete(&context, group).await).await
    }

    /// Has the only member of a classic group join and sync.
    pub async fn enter(&self, join: Join) -> Result<Joined, GroupError> {
        let joined = self.join(join).await?;
        self.sync(&joined, vec![(joined.member.clone(), Bytes::from_static(b"all"))]).await?;
        Ok(joined)
    }
}
