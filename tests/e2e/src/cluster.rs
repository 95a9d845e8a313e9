//! Nodes that share a block of loopback addresses and a list of seeds.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use crate::{Node, NodeBuilder, Subnet};

/// A cluster. `cluster[id]` is the node with that id, from 1.
pub struct Cluster {
    nodes: Vec<Node>,
    seeds: u32,
    builder: NodeBuilder,
    subnet: Arc<Subnet>,
}

impl Cluster {
    /// `size` nodes with one core and default settings, all ready. [`Node::builder`] offers more.
    #[track_caller]
    pub fn start(size: u32) -> Cluster {
        Node::builder().start_cluster(size)
    }

    pub(crate) fn new(builder: NodeBuilder, seeds: u32, subnet: Subnet) -> Cluster {
        let mut cluster = Cluster { nodes: Vec::new(), seeds, builder, subnet: Arc::new(subnet) };
        for _ in 0..seeds {
            cluster.add();
        }
        cluster
    }

    /// A node with the next id, which knows the seeds but is none. It has not been started.
    pub fn add(&mut self) -> &mut Node {
        let id = self.nodes.len() as u32 + 1;
        self.nodes.push(self.builder.clone().member(self.subnet.clone(), id, self.seeds));
        &mut self[id]
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn kill_all(&mut self) {
        self.nodes.iter_mut().for_each(Node::kill);
    }

    /// Kills whatever runs, starts every node, and waits until all are ready.
    #[track_caller]
    pub fn restart_all(&mut self) {
        self.kill_all();
        self.nodes.iter_mut().for_each(Node::launch);
        for node in &mut self.nodes {
            node.wait_ready();
        }
    }
}

impl Index<u32> for Cluster {
    type Output = Node;

    fn index(&self, id: u32) -> &Node {
        &self.nodes[id as usize - 1]
    }
}

impl IndexMut<u32> for Cluster {
    fn index_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize - 1]
    }
}
