use std::net::SocketAddr;

use weirline_io::{DirectoryLock, PreflightError, bind_tcp, bind_udp, bind_udp_range, check_process};

use crate::{any_port, child};

#[track_caller]
fn assert_says(error: PreflightError, parts: &[&str]) {
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in: {message}");
}

fn set_limit(resource: libc::c_int, soft: u64, hard: u64) {
    // SAFETY: the limit is a valid value.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &libc::rlimit { rlim_cur: soft, rlim_max: hard }) }, 0);
}

#[test]
fn a_directory_in_use_names_its_holder_and_is_free_again_afterwards() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("made/on/demand");
    let held = DirectoryLock::acquire(&path).unwrap();
    let holder = format!("in use by process {}", std::process::id());
    assert_says(DirectoryLock::acquire(&path).unwrap_err(), &["made/on/demand", &holder, "--data-dir"]);
    drop(held);
    DirectoryLock::acquire(&path).unwrap();
}

#[test]
fn a_file_in_place_of_the_directory_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_says(DirectoryLock::acquire(file.path()).unwrap_err(), &["cannot use the data directory", "--data-dir"]);
}

#[test]
fn a_file_system_without_direct_io_is_refused() {
    child::passes(|| {
        let directory = tempfile::tempdir().unwrap();
        child::fail_system_call(libc::SYS_openat, 2, libc::O_DIRECT as u32, libc::EINVAL);
        assert_says(DirectoryLock::acquire(directory.path()).unwrap_err(), &["O_DIRECT", "ext4 or XFS"]);
    });
}

#[test]
fn a_tcp_port_shared_by_another_node_s_cores_is_still_in_use() {
    let first = bind_tcp(any_port(), 2).unwrap();
    let address = first[0].local_addr().unwrap();
    assert_eq!(first[1].local_addr().unwrap(), address);
    assert_says(bind_tcp(address, 2).unwrap_err(), &[&format!("TCP port {address} is in use"), "another address"]);
}

#[test]
fn a_udp_port_in_use_is_named_also_when_it_is_a_later_core_s() {
    let mut run = bind_udp_range(any_port(), 2).unwrap();
    let (first, second) = (run[0].local_addr().unwrap(), run[1].local_addr().unwrap());
    assert_eq!(second.port(), first.port() + 1);
    run.remove(0);
    assert_says(bind_udp_range(first, 2).unwrap_err(), &[&format!("UDP port {second} is in use")]);
}

#[test]
fn a_run_of_ports_past_the_last_one_is_refused() {
    let error = bind_udp_range(SocketAddr::from(([127, 0, 77, 1], u16::MAX)), 2).unwrap_err();
    assert_says(error, &["2 consecutive UDP ports", "lower port"]);
}

#[test]
fn udp_buffers_are_as_large_as_the_system_allows() {
    let cap: usize = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap().trim().parse().unwrap();
    let socket = bind_udp(any_port()).unwrap();
    assert!(socket2::SockRef::from(&socket).recv_buffer_size().unwrap() >= 2 * cap.min(4 << 20));
}

#[test]
fn blocked_io_uring_says_how_to_allow_it() {
    child::passes(|| {
        check_process(1).unwrap();
        // One call after the other, last first, so that each is the one that the check trips over.
        for call in [libc::SYS_io_uring_enter, libc::SYS_io_uring_register, libc::SYS_io_uring_setup] {
            child::fail_system_call(call, 0, u32::MAX, libc::EPERM);
            assert_says(check_process(1).unwrap_err(), &["io_uring is not available", "io_uring_disabled", "seccomp"]);
        }
    });
}

#[test]
fn too_little_memlock_says_how_to_raise_it() {
    child::passes(|| {
        set_limit(libc::RLIMIT_MEMLOCK as _, 64 << 10, 64 << 10);
        assert_says(check_process(1).unwrap_err(), &["64 KiB", "512 KiB", "ulimit -l", "LimitMEMLOCK"]);
    });
}

#[test]
fn soft_limits_are_raised_to_the_hard_ones() {
    child::passes(|| {
        set_limit(libc::RLIMIT_NOFILE as _, 32, 512);
        check_process(1).unwrap();
        let files: Result<Vec<_>, _> = (0..256).map(|_| std::fs::File::open("/dev/null")).collect();
        files.expect("more descriptors than the soft limit allowed");
    });
}
