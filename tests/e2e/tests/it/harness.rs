//! What the other tests rely on the harness for.

use std::path::Path;
use std::process::Command;

use weirline_e2e::{Process, run, weirline};

#[test]
fn the_binary_is_found_or_built() {
    assert!(run(weirline(&["--version"]), b"").success().contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_process_outlives_the_thread_that_started_it_but_not_its_handle() {
    let mut sleeper = Command::new("sleep");
    sleeper.arg("600");
    let mut process = std::thread::spawn(|| Process::start(sleeper)).join().unwrap();
    let entry = format!("/proc/{}", process.id());
    assert_eq!(run(Command::new("cat"), b"meanwhile").success(), "meanwhile");
    assert_eq!(process.status(), None);
    drop(process);
    assert!(!Path::new(&entry).exists());
}
