//! One `weirline serve` process, which can be killed and started again on the same data and addresses.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use crate::{Cluster, Finished, Http, Process, Subnet, run, wait_for, weirline};

/// What a node, or each node of a cluster, is started with.
#[derive(Clone)]
pub struct NodeBuilder {
    cores: u16,
    topology: String,
    settings: String,
    arguments: Vec<String>,
    data_dirs: Vec<PathBuf>,
}

impl NodeBuilder {
    /// One by default.
    pub fn cores(self, cores: u16) -> NodeBuilder {
        NodeBuilder { cores, ..self }
    }

    /// `both` by default. Only a cluster states it.
    pub fn topology(self, topology: &str) -> NodeBuilder {
        NodeBuilder { topology: topology.into(), ..self }
    }

    /// Whole TOML tables to add to the node's file, such as `"[limits]\nevent_bytes = 1000"`.
    pub fn settings(self, toml: &str) -> NodeBuilder {
        NodeBuilder { settings: format!("{}\n{toml}\n", self.settings), ..self }
    }

    /// One more argument for `weirline serve`.
    pub fn argument(mut self, argument: &str) -> NodeBuilder {
        self.arguments.push(argument.into());
        self
    }

    /// Data directories in place of the node's own. One that is relative lies in its scratch directory.
    pub fn data_dirs(self, data_dirs: &[&Path]) -> NodeBuilder {
        NodeBuilder { data_dirs: data_dirs.iter().map(PathBuf::from).collect(), ..self }
    }

    /// A lone node that has not been started.
    pub fn build(self) -> Node {
        self.member(Arc::new(Subnet::claim()), 1, 0)
    }

    /// A lone node that is ready.
    #[track_caller]
    pub fn start(self) -> Node {
        let mut node = self.build();
        node.restart();
        node
    }

    /// A cluster of nodes 1 to `size`, all ready.
    #[track_caller]
    pub fn start_cluster(self, size: u32) -> Cluster {
        let mut cluster = self.build_cluster(size);
        cluster.restart_all();
        cluster
    }

    /// A cluster of nodes 1 to `size`, none of them started.
    pub fn build_cluster(self, size: u32) -> Cluster {
        self.build_cluster_in(Subnet::claim(), size)
    }

    pub fn build_cluster_in(self, subnet: Subnet, size: u32) -> Cluster {
        Cluster::new(self, size, subnet)
    }

    pub(crate) fn member(self, subnet: Arc<Subnet>, id: u32, seeds: u32) -> Node {
        let directory = tempfile::Builder::new().prefix("weirline-").tempdir().unwrap();
        let http = Http::new(format!("http://{}", subnet.http(id)));
        Node { runs: Vec::new(), id, seeds, builder: self, http, directory, subnet }
    }
}

/// A node. It derefs to an [`Http`] client for itself.
pub struct Node {
    /// Every process that it has been, kept for their logs. Declared first, so that they die before the data goes.
    runs: Vec<Process>,
    id: u32,
    seeds: u32,
    builder: NodeBuilder,
    http: Http,
    directory: TempDir,
    subnet: Arc<Subnet>,
}

impl std::ops::Deref for Node {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.http
    }
}

impl Node {
    pub fn builder() -> NodeBuilder {
        NodeBuilder {
            cores: 1,
            topology: "both".into(),
            settings: String::new(),
            arguments: Vec::new(),
            data_dirs: vec!["data".into()],
        }
    }

    /// A lone node with one core and default settings, ready.
    #[track_caller]
    pub fn start() -> Node {
        Node::builder().start()
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.http_address())
    }

    pub fn http_address(&self) -> SocketAddr {
        self.subnet.http(self.id)
    }

    /// Of core 0.
    pub fn quic_address(&self) -> SocketAddr {
        self.subnet.quic(self.id)
    }

    /// The first, if it has several.
    pub fn data_dir(&self) -> PathBuf {
        self.scratch().join(&self.builder.data_dirs[0])
    }

    /// A directory for the test's own files, removed with the node.
    pub fn scratch(&self) -> &Path {
        self.directory.path()
    }

    /// Changes what the next start uses, as in `node.reconfigure(|node| node.cores(2))`.
    pub fn reconfigure(&mut self, change: impl FnOnce(NodeBuilder) -> NodeBuilder) {
        self.builder = change(self.builder.clone());
    }

    /// Writes the node's file, and returns the command that would start it.
    pub fn serve_command(&self) -> Command {
        let Node { id, subnet, builder, .. } = self;
        let data_dir = match &builder.data_dirs[..] {
            [_] => format!("{:?}", self.data_dir()),
            several => format!("{:?}", several.iter().map(|path| self.scratch().join(path)).collect::<Vec<_>>()),
        };
        let mut file = format!("[node]\nid = {id}\ndata_dir = {data_dir}\ncores = {}\n", builder.cores);
        file += &format!("http = \"{}\"\nquic = \"{}\"\n", subnet.http(*id), subnet.quic(*id));
        if self.seeds > 0 {
            let seeds: Vec<_> = (1..=self.seeds).map(|seed| format!("{seed} = \"{}\"", subnet.peer(seed))).collect();
            file += &format!("peer = \"{}\"\n[cluster]\nname = \"test\"\n", subnet.peer(*id));
            file += &format!("topology = {:?}\nseeds = {{ {} }}\n", builder.topology, seeds.join(", "));
        }
        let path = self.scratch().join("node.toml");
        std::fs::write(&path, file + &builder.settings).unwrap();
        let mut command = weirline(&["serve", "--config"]);
        command.arg(path).args(&builder.arguments);
        command
    }

    /// Starts the process, killing the one before if it still runs, and does not wait.
    pub fn launch(&mut self) {
        self.launch_as(self.serve_command());
    }

    /// [`Node::launch`], with a changed [`Node::serve_command`].
    pub fn launch_as(&mut self, command: Command) {
        self.kill();
        self.runs.push(Process::start(command));
    }

    /// Waits until `/readyz` answers 200. Panics at once if the process ends.
    #[track_caller]
    pub fn wait_ready(&mut self) {
        let ended = wait_for(&format!("node {} to be ready", self.id), || match self.process().status() {
            None => self.is_ready().then_some(None),
            ended => Some(ended),
        });
        assert_eq!(ended, None, "node {} ended while starting", self.id);
    }

    /// [`Node::launch`], then [`Node::wait_ready`].
    #[track_caller]
    pub fn restart(&mut self) {
        self.launch();
        self.wait_ready();
    }

    /// SIGKILL, if it runs. Returns once it is gone.
    pub fn kill(&mut self) {
        if let Some(process) = self.runs.last_mut() {
            process.signal(libc::SIGKILL);
            process.finish();
        }
    }

    /// SIGTERM. Returns once it has exited, which must be with status 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(libc::SIGTERM);
        self.process().finish().success();
    }

    /// SIGSTOP.
    pub fn pause(&mut self) {
        self.process().signal(libc::SIGSTOP);
    }

    /// SIGCONT.
    pub fn resume(&mut self) {
        self.process().signal(libc::SIGCONT);
    }

    /// Kills the node and deletes its data.
    pub fn wipe(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.data_dir()).unwrap();
    }

    /// The latest process.
    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.runs.last_mut().expect("the node has not been started")
    }

    /// What the latest process has logged.
    pub fn log(&self) -> String {
        self.runs.last().map(Process::stderr).unwrap_or_default()
    }

    /// A client command aimed at this node, such as `["topic", "list"]`.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = weirline(arguments);
        command.env("WEIRLINE_SERVER", self.url());
        command
    }

    /// Runs a client command against this node, with `input` as its standard input.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str], input: &[u8]) -> Finished {
        run(self.command(arguments), input)
    }
}
