//! What every trial is given: the two CPUs, the programs and a place on the disk.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use tempfile::TempDir;

use super::{Arguments, MTU};

#[derive(Clone)]
pub(super) struct Rig {
    pub server_cpu: usize,
    pub client_cpu: usize,
    /// For the two followers of a replicated partition.
    pub follower_cpus: [usize; 2],
    pub duration: Duration,
    pub backlog_mb: u32,
    pub weirline: PathBuf,
    /// What its `bench` and `plan` say of their flags.
    help: String,
    /// `None` leaves the client its default.
    pub mtu: Option<u16>,
    pub events: Option<PathBuf>,
    pub iggy: Option<PathBuf>,
    pub nats: Option<PathBuf>,
    pub clients: Option<PathBuf>,
    pub directory: PathBuf,
}

impl Rig {
    pub fn new(arguments: &Arguments) -> anyhow::Result<Rig> {
        let cpus = weirline_io::allowed_cpus()?;
        let directory = &arguments.directory;
        std::fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
        let beside = std::env::current_exe()?.with_file_name("../weirline");
        let iggy = arguments.iggy.as_deref().map(|directory| {
            program(&directory.join("iggy-server")).and(program(&directory.join("iggy-bench")))?;
            anyhow::Ok(directory.canonicalize()?)
        });
        let events = arguments.events.as_deref().map(|file| {
            ensure!(file.is_file(), "there is no file of events at {}", file.display());
            Ok(file.canonicalize()?)
        });
        let rig = Rig {
            server_cpu: cpus[0],
            client_cpu: cpus[cpus.len() - 1],
            follower_cpus: [1, 2].map(|place| cpus[place.min(cpus.len() - 1)]),
            duration: Duration::from_secs(arguments.seconds.into()),
            backlog_mb: arguments.backlog_mb,
            weirline: PathBuf::new(),
            help: String::new(),
            mtu: Some(MTU),
            events: events.transpose()?,
            iggy: iggy.transpose()?,
            nats: arguments.nats.as_deref().map(program).transpose()?,
            clients: arguments.clients.as_deref().map(std::path::absolute).transpose()?,
            directory: directory.canonicalize()?,
        };
        rig.with_build(arguments.weirline.as_ref().unwrap_or(&beside))
    }

    /// The same for another `weirline`, which is both the server and the client.
    pub fn with_build(&self, path: &Path) -> anyhow::Result<Rig> {
        let (weirline, mut help) = (program(path)?, String::new());
        for command in ["bench", "plan"] {
            let output = Command::new(&weirline).args([command, "--help"]).output();
            let output = output.with_context(|| format!("cannot start {}", weirline.display()))?;
            ensure!(output.status.success(), "{} has no command {command}", weirline.display());
            help += &String::from_utf8_lossy(&output.stdout);
        }
        Ok(Rig { weirline, help, ..self.clone() })
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.help.split_whitespace().any(|word| word == flag)
    }

    pub fn at_default_mtu(&self) -> Rig {
        Rig { mtu: None, ..self.clone() }
    }

    pub fn scratch(&self) -> anyhow::Result<TempDir> {
        Ok(tempfile::Builder::new().prefix("trial-").tempdir_in(&self.directory)?)
    }

    /// Waits for what a trial left the file system to do, so that the next one does not pay for it.
    pub fn settle(&self) -> anyhow::Result<()> {
        let directory = File::open(&self.directory)?;
        // SAFETY: the descriptor is open, and the call takes no pointer.
        ensure!(unsafe { libc::syncfs(directory.as_raw_fd()) } == 0, std::io::Error::last_os_error());
        Ok(())
    }

    /// Runs `work` on a new thread on the client's CPU. The threads that it starts stay there too.
    pub fn as_client<T: Send>(&self, work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
        let pinned = || weirline_io::pin_thread(&[self.client_cpu]).map_err(anyhow::Error::from).and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(pinned).join().expect("a client does not panic"))
    }

    pub fn machine(&self) -> String {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let processors = read("/proc/cpuinfo");
        let model = processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        let (model, kernel) = (model.unwrap_or(std::env::consts::ARCH), read("/proc/sys/kernel/osrelease"));
        format!(
            "{model}, Linux {}; server on CPU {}, client on CPU {}",
            kernel.trim(),
            self.server_cpu,
            self.client_cpu
        )
    }
}

fn program(path: &Path) -> anyhow::Result<PathBuf> {
    ensure!(path.is_file(), "there is no program at {}", path.display());
    Ok(path.canonicalize()?)
}

/// A loopback port that is free just now, for both TCP and UDP.
pub(super) fn free_address() -> anyhow::Result<SocketAddr> {
    loop {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        if UdpSocket::bind(address).is_ok() {
            return Ok(address);
        }
    }
}

/// Writes a certificate for the loopback address, and its key. Gives their paths.
pub(super) fn certificate(directory: &Path) -> anyhow::Result<(PathBuf, PathBuf)> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
    let (certificate, key) = (directory.join("certificate.pem"), directory.join("key.pem"));
    std::fs::write(&certificate, made.cert.pem())?;
    std::fs::write(&key, made.signing_key.serialize_pem())?;
    Ok((certificate, key))
}
