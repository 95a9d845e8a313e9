//! Child processes whose output goes to files, and which die with the test.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{LazyLock, mpsc};

use tempfile::NamedTempFile;

use crate::{binary, wait_for};

/// How much of a failed test's log is shown.
const SHOWN_LINES: usize = 120;

/// A command for the binary under test, untouched by the developer's own `WEIRLINE_*` variables.
pub fn weirline(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    for name in ["SERVER", "CONTEXT", "TOKEN", "TOKEN_FILE", "TENANT", "CA", "CLIENT_CERT", "CLIENT_KEY", "MTU", "JSON"]
    {
        command.env_remove(format!("WEIRLINE_{name}"));
    }
    // The developer's own contexts must not lead a test to a real cluster.
    command.env("XDG_CONFIG_HOME", "/dev/null");
    command
}

/// Runs `command` to its end, with `input` as its standard input.
#[track_caller]
pub fn run(command: Command, input: &[u8]) -> Finished {
    Process::with_input(command, input).finish()
}

/// What a process left behind.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Asserts status 0, and returns the standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}:\n{}", self.status, self.stderr);
        self.stdout
    }

    /// Asserts this status, and that the standard error holds each of `parts`.
    #[track_caller]
    pub fn assert_fails(&self, code: i32, parts: &[&str]) {
        assert_eq!(self.status.code(), Some(code), "{}", self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in:\n{}", self.stderr);
        }
    }
}

/// A running child. Dropping it kills it, and shows its standard error if the test is failing.
pub struct Process {
    child: Child,
    description: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: Command) -> Process {
        Process::with_input(command, b"")
    }

    pub fn with_input(mut command: Command, input: &[u8]) -> Process {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let append = |file: &NamedTempFile| File::options().append(true).open(file.path()).unwrap();
        command.stdin(stdin).stdout(append(&stdout)).stderr(append(&stderr));
        let description = format!("{:?}", command.get_args().collect::<Vec<_>>());
        let child = spawn_tied(command).unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Process { child, description, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stdout.path()).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stderr.path()).unwrap()).into_owned()
    }

    /// Its status, if it has ended.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Sends `signal`, such as `libc::SIGTERM`, unless the process has ended.
    pub fn signal(&mut self, signal: libc::c_int) {
        if self.status().is_none() {
            // SAFETY: `kill` takes no pointer. The child has not been reaped, so the id is still its own.
            unsafe { libc::kill(self.id() as libc::pid_t, signal) };
        }
    }

    /// Waits until the standard error holds `text`. Panics if the process ends without it.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        let found = wait_for(text, || {
            let ended = self.status().is_some();
            let found = self.stderr().contains(text);
            (found || ended).then_some(found)
        });
        assert!(found, "the process ended without saying {text:?}");
    }

    /// Waits for the process to end.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        let status = wait_for("the process to end", || self.status());
        Finished { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.stderr();
            let lines: Vec<_> = log.lines().collect();
            let shown = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
            eprintln!("---- process {} {} ----\n{shown}", self.id(), self.description);
        }
    }
}

/// Starts a child that the kernel kills when this process ends, however it ends.
fn spawn_tied(mut command: Command) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    // The tie is to the thread that forks, so one that never ends does it for all.
    static PARENT: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        std::thread::spawn(|| orders.into_iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn()))));
        sender
    });
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    };
    let (reply, child) = mpsc::channel();
    PARENT.send((command, reply)).expect("the parent thread never ends");
    child.recv().expect("the parent thread never ends")
}
