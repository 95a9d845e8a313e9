//! Which CPUs the process may use, and pinning a thread to some of them.

use std::io;

/// The CPUs that this process may run on, in rising order. `taskset` and a container's cpuset narrow them.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut set = empty_set();
    // The process id names the main thread, which is never pinned; 0 would name the caller, which may be.
    // SAFETY: `set` is a valid place of the stated size.
    if unsafe { libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: each index is below the size of the set.
    Ok((0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect())
}

/// How many whole CPUs the process can keep busy: as many as it may run on, or fewer under a cgroup's CPU quota, but at
/// least one. The calling thread must not be pinned.
pub fn usable_cpu_count() -> io::Result<usize> {
    std::thread::available_parallelism().map(usize::from)
}

/// Keeps the calling thread on `cpus`.
pub fn pin_thread(cpus: &[usize]) -> io::Result<()> {
    let mut set = empty_set();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < libc::CPU_SETSIZE as usize) {
        // SAFETY: the index is below the size of the set.
        unsafe { libc::CPU_SET(cpu, &mut set) };
    }
    // SAFETY: `set` is valid for the stated size.
    if unsafe { libc::sched_setaffinity(0, size_of_val(&set), &set) } != 0 {
        let error = io::Error::last_os_error();
        return Err(io::Error::new(error.kind(), format!("cannot run on CPU {cpus:?}: {error}")));
    }
    Ok(())
}

fn empty_set() -> libc::cpu_set_t {
    // SAFETY: a `cpu_set_t` is an array of bits, and all zero is the empty set.
    unsafe { std::mem::zeroed() }
}
