//! A cluster on one machine, to try things on. Each node is a process with an ordinary settings file, so that one can
//! be killed and started again by hand.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use toml::{Table, Value};
use weirline_io::DirectoryLock;

use crate::config::{DEFAULT_HTTP, DEFAULT_PEER, DEFAULT_QUIC, File, read_text};
use crate::signals::{Request, on_signals};
use crate::{Flags, Listen, LogFormat, NodeError, banner};

enum Event {
    Ready,
    Ended(usize),
    Signal(Request),
}

struct Member {
    file: PathBuf,
    url: String,
    kafka: Option<String>,
    /// `None` once it has ended.
    process: Option<Child>,
}

/// Runs `size` nodes until SIGTERM or SIGINT has drained them. Node *n* listens on the *n*th address from those of
/// `flags`, on the same ports. A settings file in `flags` supplies the tables other than `[node]` and `[cluster]`.
pub fn serve_local_cluster(flags: &Flags, size: u8) -> Result<(), NodeError> {
    let plan = || {
        let (shared, token_file) = shared_tables(flags)?;
        let files = (1..=size).map(|id| node_file(flags, &shared, id, size)).collect::<Result<Vec<_>, NodeError>>()?;
        Ok::<_, NodeError>((files, token_file))
    };
    let (files, token_file) = plan()?;
    let directory = flags.data_dir.clone().unwrap_or("weirline-cluster".into());
    let _lock = DirectoryLock::acquire(&directory)?;
    let directory =
        std::path::absolute(&directory).map_err(|error| NodeError::file("the directory", &directory, error))?;

    let (sender, events) = mpsc::channel();
    let signals = sender.clone();
    on_signals(move |request| drop(signals.send(Event::Signal(request))))?;
    let mut members = Vec::new();
    for (index, (table, http)) in files.into_iter().enumerate() {
        let url = format!("{}://{http}", if table.contains_key("tls") { "https" } else { "http" });
        let kafka = table["node"].get("kafka").and_then(Value::as_str).map(str::to_owned);
        let file = write_node_file(&directory, index, table)?;
        let process = launch(&file, flags.log_format, index, &sender).map_err(NodeError::system("start a node"))?;
        members.push(Member { file, url, kafka, process: Some(process) });
    }
    let rewrite = || {
        let mut files = plan()?.0.into_iter().enumerate();
        files.try_for_each(|(index, (table, _))| write_node_file(&directory, index, table).map(drop))
    };
    supervise(&mut members, &events, token_file.as_deref(), rewrite)
}

fn write_node_file(directory: &Path, index: usize, mut table: Table) -> Result<PathBuf, NodeError> {
    let data_dir = directory.join(format!("node-{}", index + 1));
    let file = data_dir.with_extension("toml");
    let text = data_dir.to_str().ok_or_else(|| NodeError::file("the directory", directory, "its name is not UTF-8"))?;
    table["node"]["data_dir"] = text.into();
    std::fs::write(&file, table.to_string()).map_err(|error| NodeError::file("cannot write", &file, error))?;
    Ok(file)
}

/// The tables that every node gets, and the admin token's file if they name one.
fn shared_tables(flags: &Flags) -> Result<(Table, Option<PathBuf>), NodeError> {
    let Some(path) = &flags.config else { return Ok((Table::new(), None)) };
    let token_file = File::load(path)?.auth.map(|auth| auth.admin_token_file);
    let refuse = |cause: String| NodeError::file("the settings file", path, cause);
    let tables: Table = read_text("the settings file", path)?.parse().map_err(|error| refuse(format!("{error}")))?;
    if tables.contains_key("node") || tables.contains_key("cluster") {
        return Err(refuse("--local-cluster writes [node] and [cluster] itself; leave them out".into()));
    }
    Ok((tables, token_file))
}

/// A node's settings, with `data_dir` still to fill in, and its HTTP address.
fn node_file(flags: &Flags, shared: &Table, id: u8, size: u8) -> Result<(Table, SocketAddr), NodeError> {
    let address = |first: Option<Listen>, default: SocketAddr, id: u8| {
        let first = first.map_or(default, |listen| listen.0);
        let ip = match first.ip() {
            IpAddr::V4(ip) if ip.is_loopback() => Some(Ipv4Addr::from_bits(ip.to_bits() + u32::from(id - 1))),
            _ => None,
        };
        let nth = ip.filter(|ip| ip.is_loopback() && first.port() != 0).map(|ip| SocketAddr::from((ip, first.port())));
        nth.ok_or_else(|| {
            NodeError::Settings(format!("--local-cluster needs a fixed port in 127.0.0.0/8, not {first}"))
        })
    };
    let peer = |id| address(flags.peer, DEFAULT_PEER, id).map(|address| address.to_string());
    let seeds =
        (1..=size).map(|id| Ok((id.to_string(), Value::from(peer(id)?)))).collect::<Result<Table, NodeError>>()?;
    let http = address(flags.http, DEFAULT_HTTP, id)?;
    let (http_text, quic, peer) = (http.to_string(), address(flags.quic, DEFAULT_QUIC, id)?.to_string(), peer(id)?);
    let (id, cores) = (i64::from(id), i64::from(flags.cores.unwrap_or(1)));
    let mut table = toml::toml! {
        [node]
        id = id
        data_dir = ""
        cores = cores
        http = http_text
        quic = quic
        peer = peer

        [cluster]
        name = "local"
        topology = "both"
        seeds = seeds
    };
    if let (Some(first), Some(node)) = (flags.kafka, table["node"].as_table_mut()) {
        node.insert("kafka".into(), address(None, first.0, id as u8)?.to_string().into());
    }
    table.extend(shared.clone());
    Ok((table, http))
}

fn launch(file: &Path, format: LogFormat, index: usize, events: &mpsc::Sender<Event>) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["serve", "--log-format", if format == LogFormat::Json { "json" } else { "text" }, "--config"])
        .arg(file);
    // In a group of its own, a node does not get the terminal's SIGINT as well as ours.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    };
    let mut child = command.spawn()?;
    let (mut stdout, stderr) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
    let (ready, ended) = (events.clone(), events.clone());
    std::thread::Builder::new().spawn(move || {
        // A node writes to stdout only once it is ready.
        if stdout.read_exact(&mut [0]).is_ok() {
            let _ = ready.send(Event::Ready);
        }
        let _ = io::copy(&mut stdout, &mut io::sink());
    })?;
    std::thread::Builder::new().spawn(move || {
        let prefix = if format == LogFormat::Json { String::new() } else { format!("node {} | ", index + 1) };
        for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
            let _ = io::stderr().write_all(&[prefix.as_bytes(), &line, b"\n"].concat());
        }
        let _ = ended.send(Event::Ended(index));
    })?;
    Ok(child)
}

fn supervise(
    members: &mut [Member],
    events: &mpsc::Receiver<Event>,
    token_file: Option<&Path>,
    rewrite: impl Fn() -> Result<(), NodeError>,
) -> Result<(), NodeError> {
    let (mut ready, mut stopping, mut failure) = (0, false, None);
    while members.iter().any(|member| member.process.is_some()) {
        match events.recv().expect("the signal thread holds a sender") {
            Event::Ready => {
                ready += 1;
                if ready == members.len() {
                    print_ready(members, token_file);
                }
            }
            Event::Signal(Request::Stop(signal)) => {
                stopping = true;
                send(members, signal);
            }
            // A node that has only just been started would die of the signal.
            Event::Signal(Request::Reload) if ready < members.len() => banner::print("Not reloaded: still starting.\n"),
            Event::Signal(Request::Reload) => match rewrite() {
                Ok(()) => send(members, libc::SIGHUP),
                Err(error) => banner::print(&format!("Not reloaded: {error}\n")),
            },
            Event::Ended(index) => {
                let mut process = members[index].process.take().expect("a node ends once");
                let status = process.wait().map_err(NodeError::system("wait for a node"))?;
                let ended = format!("node {} ended ({status})", index + 1);
                if stopping {
                    failure = failure.or(Some(ended).filter(|_| !status.success()));
                } else if ready < members.len() {
                    (stopping, failure) = (true, Some(format!("{ended} before the cluster was ready")));
                    send(members, libc::SIGTERM);
                } else {
                    let file = banner::shell_word(&members[index].file.to_string_lossy());
                    banner::print(&format!("{ended}. To start it again: weirline serve --config {file}\n"));
                }
            }
        }
    }
    let failure = failure.or((!stopping).then(|| "every node has ended".into()));
    failure.map_or(Ok(()), |cause| Err(NodeError::Abrupt(cause)))
}

fn send(members: &[Member], signal: libc::c_int) {
    for process in members.iter().filter_map(|member| member.process.as_ref()) {
        // SAFETY: `kill` takes no pointer. The child has not been reaped, so the id is still its own.
        unsafe { libc::kill(process.id() as libc::pid_t, signal) };
    }
}

fn print_ready(members: &[Member], token_file: Option<&Path>) {
    let mut text = format!("A local cluster of {} is ready. Ctrl-C stops it.\n", members.len());
    for (index, member) in members.iter().enumerate() {
        let process = member.process.as_ref().map_or(0, Child::id);
        let kafka = member.kafka.as_ref().map(|address| format!("  Kafka {address}")).unwrap_or_default();
        text += &format!("  node {}  {}{kafka}  process {process}\n", index + 1, member.url);
    }
    banner::print(&(text + &banner::example(&members[0].url, token_file)));
}
