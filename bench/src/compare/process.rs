//! A child process that is kept on its CPUs, and that does not outlive its handle or this program.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

/// How long any one wait may last.
const DEADLINE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(5);
const QUOTED_LINES: usize = 6;

pub(super) struct Process {
    name: String,
    child: Child,
    stdout: File,
    stderr: File,
}

impl Process {
    pub fn start(command: &mut Command, cpu: usize) -> anyhow::Result<Process> {
        Process::start_on(command, vec![cpu])
    }

    pub fn start_on(command: &mut Command, cpus: Vec<usize>) -> anyhow::Result<Process> {
        let stdout = tempfile::tempfile()?;
        Process::spawn(command.stdout(stdout.try_clone()?), cpus, stdout)
    }

    /// Its output goes into a pipe that nobody reads.
    pub fn start_unread(command: &mut Command, cpu: usize) -> anyhow::Result<Process> {
        Process::spawn(command.stdout(Stdio::piped()), vec![cpu], tempfile::tempfile()?)
    }

    fn spawn(command: &mut Command, cpus: Vec<usize>, stdout: File) -> anyhow::Result<Process> {
        let (name, stderr) = (command.get_program().to_string_lossy().into_owned(), tempfile::tempfile()?);
        let confine = move || {
            // SAFETY: the call takes no pointer.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            pin(0, &cpus)
        };
        // SAFETY: between the fork and the exec it makes two system calls and allocates nothing.
        unsafe { command.pre_exec(confine) };
        let child = command.stdin(Stdio::null()).stderr(stderr.try_clone()?).spawn();
        Ok(Process { child: child.with_context(|| format!("cannot start {name}"))?, name, stdout, stderr })
    }

    /// Waits until `holds` does. Fails if the process ends first.
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&Process) -> bool) -> anyhow::Result<()> {
        let started = Instant::now();
        loop {
            let ended = self.child.try_wait()?;
            if holds(self) {
                return Ok(());
            }
            if let Some(status) = ended {
                bail!("{} ended ({status}) before {what}: {}", self.name, self.last_words());
            }
            ensure!(started.elapsed() < DEADLINE, "gave up waiting for {what}: {}", self.last_words());
            std::thread::sleep(POLL);
        }
    }

    /// Waits for a successful end, and gives what it printed.
    pub fn finish(mut self) -> anyhow::Result<String> {
        let started = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait()? {
                ensure!(status.success(), "{} failed ({status}): {}", self.name, self.last_words());
                return Ok(text_of(&self.stdout));
            }
            ensure!(started.elapsed() < DEADLINE, "{} did not end: {}", self.name, self.last_words());
            std::thread::sleep(POLL);
        }
    }

    /// Asks it to end, and waits until it has.
    pub fn stop(self) -> anyhow::Result<()> {
        // SAFETY: the call takes no pointer, and the id is that of a child that has not been waited for.
        unsafe { libc::kill(self.child.id() as libc::pid_t, libc::SIGTERM) };
        self.finish().map(drop)
    }

    pub fn has_said(&self, words: &str) -> bool {
        text_of(&self.stderr).contains(words) || text_of(&self.stdout).contains(words)
    }

    fn last_words(&self) -> String {
        let text = text_of(&self.stdout) + &text_of(&self.stderr);
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
    }

    /// User and system time so far, over all its threads.
    pub fn cpu_time(&self) -> anyhow::Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: `clock` and `time` are valid places for the results.
        let read = unsafe {
            libc::clock_getcpuclockid(self.child.id() as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(read, "cannot read the processor time of {}", self.name);
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// The time that the thread of this name has run so far.
    pub fn thread_time(&self, name: &str) -> anyhow::Result<Duration> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id()))?.flatten().map(|it| it.path());
        let mut named = threads.filter(|it| std::fs::read_to_string(it.join("comm")).is_ok_and(|it| it.trim() == name));
        let thread = named.next().with_context(|| format!("{} has no thread {name}", self.name))?;
        let times = std::fs::read_to_string(thread.join("schedstat"))?;
        Ok(Duration::from_nanos(times.split(' ').next().unwrap_or_default().parse()?))
    }

    /// The most that has ever been resident.
    pub fn peak_memory_mib(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.context("the kernel gives no peak memory")?.trim().parse::<f64>()? / 1024.0)
    }

    pub fn move_to(&self, cpu: usize) -> anyhow::Result<()> {
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            // A thread may end meanwhile, and the kernel's own I/O workers refuse.
            let _ = pin(thread?.file_name().to_string_lossy().parse()?, &[cpu]);
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn pin(thread: libc::pid_t, cpus: &[usize]) -> io::Result<()> {
    // SAFETY: all zero is the empty set, the CPUs came from such a set, and the set has the stated size.
    let failed = unsafe {
        let mut set = std::mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(thread, size_of::<libc::cpu_set_t>(), &set) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Leaves the file's position alone, since the child shares it.
fn text_of(mut file: &File) -> String {
    let mut bytes = vec![0; file.stream_position().unwrap_or(0) as usize];
    let _ = file.read_exact_at(&mut bytes, 0);
    String::from_utf8_lossy(&bytes).into_owned()
}
