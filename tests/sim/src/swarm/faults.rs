//! Inflicts the plan's faults, and restarts the nodes that go down, as a service manager would.
//!
//! Any node may fail in any way that loses nothing which it had synced. Only the plan's victim ever loses more.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use weirline_broker::{Code, StartError};
use weirline_record::NodeId;
use weirline_runtime::Queue;
use weirline_store::sim::Faults;

use super::observer::start_observed;
use super::plan::{Fault, RESERVE_BYTES, one_in, pick};
use super::sinks::{start_senders, stop_gracefully};
use super::stage::{Phase, Stage};
use crate::world::{DISK_LATENCY, Exit, Node, Weather};

const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(20);
/// Enough to copy a whole node within the bound on recovery. The queues stay as small as they were.
const CALM_BYTES_PER_S: u64 = 1 << 20;
const MOST_NODES: usize = 6;
/// Two clocks that drift this far apart each way stay within the margin between a lease and its expiry.
const MOST_DRIFT_PPM: i32 = 50_000;

pub(super) struct Nemesis {
    stage: Rc<Stage>,
    weather: Cell<Weather>,
    /// When each node that is down is started again.
    downtimes: RefCell<BTreeMap<NodeId, Duration>>,
    /// The processes, by node and boot, whose disk has refused or failed operations. They may stop with an error.
    troubled: RefCell<BTreeSet<(NodeId, u64)>>,
    troubled_disks: RefCell<BTreeSet<NodeId>>,
    /// The node that is being removed, and whether it has been switched off for good.
    pub(super) leaver: Cell<Option<(NodeId, bool)>>,
    pub(super) drained: RefCell<BTreeSet<NodeId>>,
}

/// How long a fault lasts: less than an election takes, about as long, or longer than a lease.
fn spell(random: &mut Rng) -> Duration {
    let longest = pick(random, &[100, 1_200, 1_200, 4_500]);
    Duration::from_millis(random.u64(..longest))
}

impl Nemesis {
    /// Starts the nodes, and keeps them running from now on.
    pub(super) fn start(stage: &Rc<Stage>) -> Rc<Nemesis> {
        let nemesis = Rc::new(Nemesis {
            stage: stage.clone(),
            weather: Cell::default(),
            downtimes: RefCell::default(),
            troubled: RefCell::default(),
            troubled_disks: RefCell::default(),
            leaver: Cell::new(None),
            drained: RefCell::default(),
        });
        stage.cluster.spawn(nemesis.clone().supervise());
        nemesis
    }

    async fn supervise(self: Rc<Self>) {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        while stage.phase.get() != Phase::Over {
            for node in stage.cluster.nodes().iter().filter(|node| !node.is_up() && !self.is_gone(node)) {
                let mut downtimes = self.downtimes.borrow_mut();
                let back_at = *downtimes.entry(node.id()).or_insert_with(|| stage.now() + self.downtime(node, random));
                if back_at <= stage.now() || (!stage.is_stormy() && !matches!(node.exit(), Some(Exit::Failed(_)))) {
                    downtimes.remove(&node.id());
                    if stage.plan.has(Fault::CoreChange) {
                        node.configure(|settings| settings.cores = random.u16(1..=3));
                    }
                    start_observed(stage, node);
                    start_senders(stage, node);
                    self.note_trouble(node);
                }
            }
            stage.cluster.sleep(SUPERVISOR_INTERVAL).await;
        }
    }

    fn is_gone(&self, node: &Node) -> bool {
        let refused = matches!(node.exit(), Some(Exit::Failed(error)) if matches!(*error, StartError::Refused(_)));
        self.leaver.get().is_some_and(|(leaver, off)| leaver == node.id() && (off || refused))
    }

    fn downtime(&self, node: &Node, random: &mut Rng) -> Duration {
        match node.exit() {
            None => Duration::from_millis(random.u64(..100)),
            Some(Exit::Failed(error)) => {
                let plan = &self.stage.plan;
                let damaged =
                    node.id().0 == plan.victim && (plan.has(Fault::BitFlip) || plan.has(Fault::MisdirectedWrite));
                let troubled = damaged || self.troubled.borrow().contains(&(node.id(), node.boots()));
                if !(troubled && matches!(*error, StartError::Storage { .. })) {
                    self.stage.fail(format!("node {} stopped for no good reason: {error}", node.id()));
                }
                self.stage.count("exits with an error");
                Duration::from_millis(300)
            }
            Some(_) => spell(random),
        }
    }

    fn note_trouble(&self, node: &Node) {
        if self.troubled_disks.borrow().contains(&node.id()) {
            self.troubled.borrow_mut().insert((node.id(), node.boots()));
        }
    }

    pub(super) async fn rage(self: Rc<Self>) {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        stage.cluster.set_bandwidth(Some(stage.plan.link_bytes_per_s));
        loop {
            stage.rest(random, stage.plan.respite).await;
            let Some(&fault) = random.choice(&stage.plan.faults).filter(|_| stage.is_stormy()) else { return };
            let (nemesis, mut random) = (self.clone(), random.fork());
            stage.count(format!("{fault:?}"));
            stage.cluster.spawn(async move { nemesis.inflict(fault, &mut random).await });
        }
    }

    /// Ends every fault.
    pub(super) fn relent(&self) {
        let cluster = &self.stage.cluster;
        cluster.set_weather(Weather::default());
        cluster.set_bandwidth(Some(self.stage.plan.link_bytes_per_s.max(CALM_BYTES_PER_S)));
        cluster.heal();
        self.troubled_disks.take();
        for node in cluster.nodes() {
            node.resume();
            node.defuse();
            node.set_disk_latency(DISK_LATENCY);
            node.disk().set_faults(Faults::default());
            node.disk().set_capacity(None);
        }
    }

    /// Any node, or as often one that leads the metadata log, since that hurts more.
    fn target(&self, random: &mut Rng) -> Rc<Node> {
        let nodes = self.stage.cluster.nodes();
        let leads = |node: &&Rc<Node>| {
            node.broker(0)
                .is_some_and(|broker| broker.inspect().groups().last().is_some_and(|(_, g)| g.is_ready_leader()))
        };
        let leader = nodes.iter().find(leads).filter(|_| one_in(random, 3));
        leader.unwrap_or(&nodes[random.usize(..nodes.len())]).clone()
    }

    async fn inflict(&self, fault: Fault, random: &mut Rng) {
        let (cluster, node, spell) = (&self.stage.cluster, self.target(random), spell(random));
        let (id, other) = (node.id().0, self.target(random).id().0);
        match fault {
            Fault::Loss | Fault::Delay | Fault::Duplication | Fault::Reordering => self.change_weather(fault, random),
            Fault::Split | Fault::OneWayCut => {
                self.weather.update(|weather| Weather { cuts_hold_frames: random.bool(), ..weather });
                cluster.set_weather(self.weather.get());
                let everyone = 1..=cluster.nodes().len() as u32;
                match (fault, random.u32(..3)) {
                    (Fault::Split, 0) => {
                        [(id, other), (other, id)].into_iter().for_each(|(from, to)| cluster.cut(from, to))
                    }
                    (Fault::Split, 1) => cluster.split(&[id, other]),
                    (Fault::Split, _) => cluster.split(&[id]),
                    (_, 0) => cluster.cut(id, other),
                    (_, 1) => everyone.for_each(|to| cluster.cut(id, to)),
                    (_, _) => everyone.for_each(|from| cluster.cut(from, id)),
                }
                cluster.sleep(spell).await;
                cluster.heal();
            }
            Fault::Pause => {
                node.pause();
                cluster.sleep(spell).await;
                node.resume();
            }
            Fault::Stall => node.stall(random.u16(..3), pick(random, &[Queue::Data, Queue::Consensus]), spell),
            Fault::SlowDisk => {
                node.set_disk_latency(Duration::from_millis(pick(random, &[5, 50, 400])));
                cluster.sleep(spell * 2).await;
                node.set_disk_latency(DISK_LATENCY);
            }
            Fault::Crash => node.crash(),
            Fault::CrashInWrite => self.crash_in_write(&node, random).await,
            Fault::CrashAll => {
                if random.bool() {
                    self.crash_in_write(&node, random).await;
                }
                cluster.nodes().iter().filter(|_| self.stage.is_stormy()).for_each(|node| node.crash());
            }
            Fault::GracefulRestart | Fault::CoreChange => stop_gracefully(&self.stage, &node).await,
            Fault::ClockDrift => node.set_drift(random.i32(-MOST_DRIFT_PPM..=MOST_DRIFT_PPM)),
            Fault::ClockStep => node.step_wall_clock(random.i64(-1_000..=1_000) * pick(random, &[1, 30, 1_000])),
            Fault::AddNode if cluster.nodes().len() < MOST_NODES => drop(cluster.add_node()),
            Fault::AddNode => {}
            Fault::Drain | Fault::Remove => self.change_standing(fault, &node, spell, random).await,
            Fault::Wipe | Fault::BitFlip | Fault::MisdirectedWrite => self.damage_victim(fault, spell, random).await,
            Fault::FailedSync | Fault::FullDisk => self.trouble_disk(fault, &node, spell, random).await,
        }
    }

    fn change_weather(&self, fault: Fault, random: &mut Rng) {
        let (mut weather, chance) = (self.weather.get(), pick(random, &[0.0, 0.01, 0.05, 0.25]));
        weather.longest_delay = Duration::from_millis(pick(random, &[5, 100, 1_500]));
        match fault {
            Fault::Loss => weather.loss = chance,
            Fault::Duplication => weather.duplication = chance,
            Fault::Reordering => weather.reordering = chance,
            _ => (weather.delay, weather.latency) = (chance / 4.0, Duration::from_micros(pick(random, &[200, 30_000]))),
        }
        self.weather.set(weather);
        self.stage.cluster.set_weather(weather);
    }

    /// Ends just after the crash, if one comes soon.
    async fn crash_in_write(&self, node: &Node, random: &mut Rng) {
        node.crash_in_disk_operation(random.u32(..12));
        for _ in 0..2_000 {
            if !node.is_up() {
                break;
            }
            self.stage.cluster.sleep(DISK_LATENCY / 2).await;
        }
        if random.bool() && self.stage.is_stormy() {
            node.crash_in_disk_operation(random.u32(..150));
        }
    }

    async fn change_standing(&self, fault: Fault, node: &Node, spell: Duration, random: &mut Rng) {
        let (stage, id) = (&self.stage, node.id());
        if self.leaver.get().is_some_and(|(leaver, _)| leaver == id || fault == Fault::Remove) {
            return;
        }
        if fault == Fault::Drain {
            self.drained.borrow_mut().insert(id);
            stage
                .call(stage.core_near(random, None), async move |_, e, context| e.cluster().drain(&context, id).await)
                .await;
            stage.cluster.sleep(spell).await;
            self.resume_drained(id, random).await;
            return;
        }
        // Three members must stay, to cover the victim's losses, and one founder, for others to join through.
        let at = stage.core_near(random, None);
        let status = stage.call(at, async |_, broker, context| broker.cluster().status(&context).await).await;
        let members = status.and_then(Result::ok).map_or(Vec::new(), |status| status.nodes);
        let can_go = members.len() > 3
            && members.iter().any(|member| member.id == id)
            && (stage.plan.cores.len(), id.0) != (1, 1);
        if can_go && self.leaver.get().is_none() && stage.is_stormy() {
            let dead = id.0 == stage.plan.victim;
            tracing::info!("removing node {id}");
            self.leaver.set(Some((id, dead)));
            self.drained.borrow_mut().remove(&id);
            if dead {
                node.crash();
            }
            stage.call(at, async move |_, broker, context| broker.cluster().remove(&context, id).await).await;
        }
    }

    /// The runbook's remedy where an election waits to hear from a node that is dead for good.
    pub(super) fn start_awaited_leaver_empty(&self) {
        let Some((leaver, true)) = self.leaver.get() else { return };
        let nodes = self.stage.cluster.nodes();
        let brokers = nodes.iter().flat_map(|node| (0..).map_while(|core| node.broker(core)));
        let mut logs = brokers.flat_map(|broker| broker.inspect().groups());
        let awaits_it = |log: &weirline_replica::Group| {
            let status = log.status();
            let is_one_of_two = status.voters.len() == 2 && log.leader().is_none();
            status.unheard.iter().chain(status.voters.iter().filter(|_| is_one_of_two)).any(|id| id.node == leaver)
        };
        if logs.any(|(_, log)| awaits_it(&log)) {
            self.stage.count("dead nodes started empty");
            self.stage.cluster.node(leaver.0).wipe();
            self.leaver.set(Some((leaver, false)));
        }
    }

    /// Gives a drained node work again, and says whether that is done.
    pub(super) async fn resume_drained(&self, id: NodeId, random: &mut Rng) -> bool {
        if !self.drained.borrow().contains(&id) {
            return true;
        }
        let at = self.stage.core_near(random, None);
        let answer =
            self.stage.call(at, async move |_, broker, context| broker.cluster().resume(&context, id).await).await;
        answer.is_some_and(|answer| answer.err().is_none_or(|problem| problem.code == Code::NotFound))
    }

    async fn damage_victim(&self, fault: Fault, spell: Duration, random: &mut Rng) {
        let (stage, node) = (&self.stage, self.stage.cluster.node(self.stage.plan.victim));
        match fault {
            Fault::Wipe => node.wipe(),
            Fault::MisdirectedWrite => {
                node.disk().set_faults(Faults { misdirected_write: pick(random, &[0.02, 0.2]), ..Faults::default() });
                stage.cluster.sleep(spell).await;
                node.disk().set_faults(Faults::default());
            }
            _ => {
                // The only copy of a last write cannot be told from a torn one, unless the log was closed after it.
                if stage.plan.is_beyond_repair() && !self.close_logs(&node).await {
                    return;
                }
                for _ in 0..random.u32(1..=3) {
                    let only = pick(random, &[None, None, Some("log"), Some("log"), Some("journal")]);
                    let flipped = node
                        .disk()
                        .flip_random_bit(|path| only.is_none_or(|only| path.extension() == Some(only.as_ref())));
                    tracing::info!("flipped a bit of node {}: {flipped:?}", node.id());
                }
                if random.bool() {
                    node.crash();
                }
            }
        }
    }

    /// Stops a node, and says whether that closed all its logs. One that is stopped before it is ready may not have
    /// opened them, and leaves them as the last crash did.
    async fn close_logs(&self, node: &Node) -> bool {
        let wait_for = async |condition: &dyn Fn() -> bool| {
            while !condition() && self.stage.is_stormy() {
                self.stage.cluster.sleep(SUPERVISOR_INTERVAL / 4).await;
            }
            condition()
        };
        if !wait_for(&|| node.is_ready()).await {
            return false;
        }
        let process = (node.id(), node.boots());
        node.begin_stop();
        wait_for(&|| !node.is_up()).await
            && matches!(node.exit(), Some(Exit::Stopped))
            && node.boots() == process.1
            && !self.troubled.borrow().contains(&process)
    }

    async fn trouble_disk(&self, fault: Fault, node: &Node, spell: Duration, random: &mut Rng) {
        if !self.troubled_disks.borrow_mut().insert(node.id()) {
            return;
        }
        tracing::info!("{fault:?} on node {} for {spell:?}", node.id());
        self.note_trouble(node);
        let (disk, chance) = (node.disk(), pick(random, &[0.02, 0.3]));
        if fault == Fault::FullDisk {
            disk.set_capacity(Some(
                disk.used_bytes() + pick(random, &[0, RESERVE_BYTES / 2, RESERVE_BYTES + (100 << 10)]),
            ));
            self.stage.cluster.sleep(spell * 2).await;
            disk.set_capacity(None);
        } else {
            disk.set_faults(Faults { failed_sync: chance, failed_write: chance / 2.0, ..Faults::default() });
            self.stage.cluster.sleep(spell).await;
            disk.set_faults(Faults::default());
        }
        self.troubled_disks.borrow_mut().remove(&node.id());
    }
}
