//! A network namespace for each node, joined by a bridge in the test's own, and cut with nftables.
//!
//! The namespaces have no names, so they end with the test however it ends, and nothing in them can reach the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use weirline_e2e::{Subnet, run};

/// The last address of the block, which no node has.
const CLIENTS: u32 = 254;

struct Namespace(File);

impl Namespace {
    /// Moves the calling thread, and the threads that it starts from now on, into a new namespace.
    fn enter_new() -> Namespace {
        // SAFETY: `unshare` takes no pointer.
        let entered = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
        assert!(entered, "a network namespace needs root: {}", io::Error::last_os_error());
        Namespace(File::open("/proc/thread-self/ns/net").unwrap())
    }

    fn confine(&self, mut command: Command) -> Command {
        let namespace = self.0.try_clone().unwrap();
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(move || match libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            })
        };
        command
    }

    fn run(&self, program: &str, arguments: &[&str], script: &str) -> String {
        let mut command = Command::new(program);
        command.args(arguments);
        run(self.confine(command), script.as_bytes()).success()
    }

    fn ip(&self, commands: &[&str]) {
        self.run("ip", &["-batch", "-"], &(commands.join("\n") + "\n"));
    }
}

pub struct Network {
    switch: Namespace,
    hosts: BTreeMap<u32, Namespace>,
    addresses: Subnet,
}

impl Network {
    /// The calling thread is from now on a client on this network.
    pub fn enter() -> Network {
        let (switch, addresses) = (Namespace::enter_new(), Subnet::private());
        let address = format!("address add {}/24 dev switch", addresses.ip(CLIENTS));
        switch.ip(&["link set lo up", "link add switch type bridge", &address, "link set switch up"]);
        Network { switch, hosts: BTreeMap::new(), addresses }
    }

    pub fn add_host(&mut self, node: u32) {
        let host = std::thread::spawn(Namespace::enter_new).join().unwrap();
        let path = format!("/proc/{}/fd/{}", std::process::id(), host.0.as_raw_fd());
        self.switch.ip(&[
            &format!("link add port{node} type veth peer name wire netns {path}"),
            &format!("link set port{node} master switch up"),
        ]);
        host.ip(&[
            "link set lo up",
            &format!("address add {}/24 dev wire", self.addresses.ip(node)),
            "link set wire up",
        ]);
        self.hosts.insert(node, host);
    }

    /// Makes `command` run on the host of `node`.
    pub fn on_host(&self, node: u32, command: Command) -> Command {
        self.hosts[&node].confine(command)
    }

    /// Lets each node hear only its own side, and the clients. The nodes that are not named are a side too.
    pub fn split(&self, sides: &[&[u32]]) {
        let side_of = |node: &u32| sides.iter().position(|side| side.contains(node));
        for (node, host) in &self.hosts {
            let others = self.hosts.keys().filter(|other| side_of(other) != side_of(node));
            let others: Vec<String> = others.map(|&other| self.addresses.ip(other).to_string()).collect();
            let rules = format!(
                "add table ip split\n\
                 add chain ip split input {{ type filter hook input priority 0; }}\n\
                 add rule ip split input ip saddr {{ {} }} counter drop\n",
                others.join(", ")
            );
            host.run("nft", &["--file", "-"], &rules);
        }
    }

    /// Ends the split, and gives the number of packets that it dropped.
    pub fn heal(&self) -> u64 {
        let heal = |host: &Namespace| {
            let rules = host.run("nft", &["list", "table", "ip", "split"], "");
            host.run("nft", &["delete", "table", "ip", "split"], "");
            let mut words = rules.split_whitespace().skip_while(|word| *word != "packets");
            words.nth(1).unwrap().parse::<u64>().unwrap()
        };
        self.hosts.values().map(heal).sum()
    }
}
