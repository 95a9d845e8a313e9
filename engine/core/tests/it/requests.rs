//! Typed requests between the cores of two nodes, whose mail the test carries by hand.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::{pending, ready};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Lane, Network, Problem, Request, Settings};
use weirline_record::{Address, CoreId, NodeId};
use weirline_runtime::{Job, Queue, Runtime};
use weirline_store::sim::SimDisk;

/// More than any exchange here takes.
const ROUNDS: usize = 10;

/// A world in which no time passes.
#[derive(Default)]
struct Still {
    tasks: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
    jobs: RefCell<Vec<(CoreId, Job)>>,
    frames: RefCell<Vec<(String, Bytes)>>,
}

impl Runtime for Still {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn wall_ms(&self) -> u64 {
        0
    }

    fn random(&self) -> u64 {
        0
    }

    fn sleep(&self, _: Duration) -> LocalBoxFuture<'static, ()> {
        pending().boxed_local()
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        ready(()).boxed_local()
    }

    fn spawn_in(&self, _: Queue, task: LocalBoxFuture<'static, ()>) {
        self.tasks.borrow_mut().push(task);
    }
}

impl Network for Still {
    fn send_local(&self, core: CoreId, job: Job) {
        self.jobs.borrow_mut().push((core, job));
    }

    fn send_remote(&self, peer: &str, _: Lane, frame: Vec<Bytes>) {
        self.frames.borrow_mut().push((peer.to_owned(), frame.concat().into()));
    }
}

/// The caller, another core of its node, and a core of another node.
struct Rig {
    world: Rc<Still>,
    caller: Rc<Core>,
    sibling: Rc<Core>,
    peer: Rc<Core>,
}

impl Rig {
    fn new() -> Rig {
        let (world, seeds) =
            (Rc::new(Still::default()), BTreeMap::from([1, 2].map(|id| (NodeId(id), format!("n{id}:1")))));
        let core = |node, core| {
            let settings = Settings {
                node: NodeId(node),
                cores: 2,
                data_dirs: Vec::new(),
                peer: seeds[&NodeId(node)].clone(),
                seeds: Some(seeds.clone()),
                segment_bytes: 4096,
                timing: Default::default(),
                raft: Default::default(),
            };
            let core = Core::new(settings, CoreId(core), world.clone(), SimDisk::new(1).handle(), world.clone());
            core.presence.set_cluster_id(7);
            core
        };
        Rig { caller: core(1, 0), sibling: core(1, 1), peer: core(2, 0), world }
    }

    /// `None` if no answer comes.
    fn call<R: Request>(&self, to: Address, request: R) -> Option<Result<R::Response, Problem>> {
        let mut call = pin!(self.caller.peers.call(to, request));
        (0..ROUNDS).find_map(|_| {
            for (core, job) in self.world.jobs.take() {
                [&self.caller, &self.sibling][usize::from(core.0)].cores.run(job);
            }
            for (to, frame) in self.world.frames.take() {
                if to == "n1:1" { &self.caller } else { &self.peer }.peers.receive(frame);
            }
            let mut tasks = self.world.tasks.take();
            tasks.retain_mut(|task| task.now_or_never().is_none());
            self.world.tasks.borrow_mut().append(&mut tasks);
            call.as_mut().now_or_never()
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Echo {
    sent: u8,
    #[serde(skip)]
    unsent: u8,
}

impl Request for Echo {
    const NAME: &'static str = "test.echo";
    type Response = (u8, u8);
}

const ECHO: Echo = Echo { sent: 1, unsent: 2 };

fn serve_echo(core: &Rc<Core>) {
    core.peers.handle(core, |_, Echo { sent, unsent }| ready(Ok((sent, unsent))));
}

#[test]
fn request_is_serialised_only_for_another_node() {
    let rig = Rig::new();
    [&rig.caller, &rig.sibling, &rig.peer].into_iter().for_each(serve_echo);
    assert_eq!(rig.call(rig.caller.address, ECHO), Some(Ok((1, 2))));
    assert_eq!(rig.call(rig.sibling.address, ECHO), Some(Ok((1, 2))));
    assert_eq!(rig.call(rig.peer.address, ECHO), Some(Ok((1, 0))));
}

#[test]
fn request_that_nobody_serves_is_refused_by_name() {
    let rig = Rig::new();
    for to in [rig.sibling.address, rig.peer.address] {
        let problem = rig.call(to, ECHO).expect("an answer").unwrap_err();
        assert!(problem.detail.contains(r#"does not know the request "test.echo""#), "{problem}");
        assert!(!problem.outcome_unknown());
    }
}

#[test]
fn node_of_another_cluster_gets_no_answer() {
    let rig = Rig::new();
    serve_echo(&rig.peer);
    rig.caller.presence.set_cluster_id(8);
    assert_eq!(rig.call(rig.peer.address, ECHO), None);
    assert_eq!(rig.peer.peers.dropped_frames(), 1);
}

#[test]
#[should_panic(expected = "two requests are named test.echo")]
fn second_handler_for_a_name_is_refused() {
    let rig = Rig::new();
    serve_echo(&rig.peer);
    serve_echo(&rig.peer);
}
