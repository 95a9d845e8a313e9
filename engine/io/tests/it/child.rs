//! Tests that change or end their process run in a copy of this one.

use std::process::{Command, Output};

const MARK: &str = "WEIRLINE_IO_TEST_CHILD";

/// In the child, runs `body` and returns `None`. In the parent, runs the current test as a child and returns its output.
pub fn run(body: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(MARK).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    Some(command.args(["--exact", &test, "--nocapture"]).env(MARK, "1").output().unwrap())
}

/// Runs `body` in a child, which must pass.
pub fn passes(body: impl FnOnce()) {
    if let Some(output) = run(body) {
        let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Makes the system call `number` fail with `errno` on this thread, when its argument `argument` has any bit of
/// `mask` set. Container runtimes block calls in the same way.
pub fn fail_system_call(number: libc::c_long, argument: u32, mask: u32, errno: i32) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    let mut program = [
        step(load, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, number as u32, 3),
        step(load, 16 + 8 * argument, 0),
        step(libc::BPF_JMP | libc::BPF_JSET, mask, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: `filter` points at a whole program, which the kernel copies.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}
