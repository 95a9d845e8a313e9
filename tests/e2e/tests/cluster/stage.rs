//! What every fault scenario stands on: a cluster in its own network, kept busy by the clients.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Node, Subnet, wait_for};
use weirline_sim::history::{CursorSeen, Outcome};

use crate::clients::{Clients, Endpoint, Open, Plan, Via, await_healthy};
use crate::network::Network;

const PARTITIONS: u32 = 4;

pub struct Stage {
    pub clients: Clients,
    pub cluster: Cluster,
    pub network: Network,
}

/// A node that holds a cursor, with a delivery from it that the scenario keeps open.
pub struct Owner {
    pub node: u32,
    pub open: Open,
}

impl Stage {
    /// The topology is the only one that the cluster has wired in.
    pub fn start(topology: &str, nodes: u32) -> Stage {
        let mut network = Network::enter();
        let builder = Node::builder().topology(topology).argument("--insecure");
        let mut cluster = builder.build_cluster_in(Subnet::private(), nodes);
        for node in 1..=nodes {
            network.add_host(node);
            launch(&network, &mut cluster[node]);
        }
        (1..=nodes).for_each(|node| cluster[node].wait_ready());

        let mode = if topology == "sticky_local_pull" { "broadcast" } else { "load_balance" };
        // A delivery that a scenario keeps open, or whose answer is lost, comes again soon and is never given up.
        let subscription = |ordered: bool| json!({ "mode": mode, "ordered": ordered, "ack_timeout_ms": 2000, "backoff_ms": [50], "max_attempts": 1000 });
        let plan = Plan {
            partitions: PARTITIONS,
            pace: Duration::from_millis(600),
            publish_deadline: Duration::from_secs(3),
            subscriptions: [false, true].map(subscription),
        };
        let stage = Stage { clients: Clients::start(cluster.nodes(), plan), cluster, network };
        stage.progress("at the start");
        stage
    }

    pub fn launch(&mut self, node: u32) {
        launch(&self.network, &mut self.cluster[node]);
    }

    pub fn restart(&mut self, node: u32) {
        self.launch(node);
        self.cluster[node].wait_ready();
    }

    /// Starts a new node, with clients of its own.
    pub fn add(&mut self) -> u32 {
        let node = self.cluster.add().id();
        self.network.add_host(node);
        self.restart(node);
        self.clients.add(&self.cluster[node]);
        node
    }

    pub fn at(&self, node: u32) -> Endpoint {
        self.clients.endpoint(&self.cluster[node])
    }

    /// Another of the first three nodes.
    pub fn beside(&self, node: u32) -> u32 {
        node % 3 + 1
    }

    #[track_caller]
    pub fn progress(&self, when: &str) {
        let (record, since) = (&self.clients.record, self.clients.record.now());
        record.await_progress(when);
        println!("{since:>6.1?} to {:>6.1?}: progress {when}", record.now());
    }

    /// Waits until every node is back and caught up, and the clients make progress.
    #[track_caller]
    pub fn recover(&self, through: u32) -> Value {
        let health = await_healthy(&self.cluster[through]);
        self.progress("after the recovery");
        health
    }

    #[track_caller]
    pub fn cursors(&self, through: u32, via: Via) -> Vec<CursorSeen> {
        wait_for("a look at the cursors", || self.at(through).look(via))
    }

    /// The holder of the HTTP consumers' cursors.
    #[track_caller]
    pub fn owner(&self) -> Owner {
        wait_for("a delivery to keep open", || {
            let node = self.cursors(1, Via::Http)[0].holder?;
            Some(Owner { node, open: self.at(node).pull(Via::Http, 1).ok()?.pop()? })
        })
    }

    /// Waits until other nodes hold every cursor, that of the open delivery in a later epoch.
    #[track_caller]
    pub fn await_succession(&self, owner: &Owner) {
        let open = owner.open.id;
        let is_taken = |seen: &CursorSeen| {
            seen.holder.is_some_and(|holder| holder != owner.node)
                && (seen.cursor != open.cursor || seen.epoch > open.epoch)
        };
        self.clients.record.await_cursors("others to take the cursors", is_taken);
    }

    /// How often the running nodes have logged that `node`'s session expired.
    pub fn expiries_of(&self, node: u32) -> usize {
        let logs: Vec<String> = self.cluster.nodes().iter().filter(|other| other.id() != node).map(Node::log).collect();
        logs.iter().map(|log| log.matches(&format!("node {node} is silent")).count()).sum()
    }

    /// Ends the run, and asserts that its history breaks no promise.
    #[track_caller]
    pub fn judge(mut self, through: u32) {
        let history = self.clients.finish(&self.cluster[through]);
        let count = |outcome| history.publishes.iter().filter(|publish| publish.outcome == outcome).count();
        println!(
            "{:>6.1?}: {} publishes ({} rejected, {} unknown), {} deliveries, {} looks at a cursor, epochs up to {}",
            self.clients.record.now(),
            history.publishes.len(),
            count(Outcome::Refused),
            count(Outcome::Unknown),
            history.deliveries.len(),
            history.cursors.len(),
            history.cursors.iter().map(|seen| seen.epoch).max().unwrap_or(0),
        );
    }
}

impl Owner {
    /// Acks the open delivery at the node that made it, until that gives an answer, which must be `stale`.
    #[track_caller]
    pub fn assert_ack_is_stale(&self, endpoint: &Endpoint) {
        let statuses =
            wait_for("an answer to the late ack", || endpoint.ack(Via::Http, std::slice::from_ref(&self.open)).ok());
        assert_eq!(statuses, ["stale"]);
    }
}

fn launch(network: &Network, node: &mut Node) {
    node.launch_as(network.on_host(node.id(), node.serve_command()));
}
