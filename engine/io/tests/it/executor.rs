use std::cell::{Cell, RefCell};
use std::os::unix::thread::JoinHandleExt;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use weirline_io::{
    Queue, Shutdown, TcpListener, TcpStream, allowed_cpus, bind_tcp, mailbox, runtime, sleep, spawn, spawn_core,
    spawn_in, timeout,
};

use crate::{DEADLINE, any_port, child, on_core};

#[test]
fn a_core_runs_on_its_cpu_alone() {
    let cpu = *allowed_cpus().unwrap().last().unwrap();
    let status = || async { std::fs::read_to_string("/proc/thread-self/status").unwrap() };
    let status = spawn_core("pinned".into(), cpu, status).unwrap().join().unwrap();
    assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
}

#[test]
fn a_cpu_that_does_not_exist_is_an_error() {
    let error = spawn_core("nowhere".into(), 100_000, || async {}).unwrap_err();
    assert!(error.to_string().contains("CPU [100000]"), "{error}");
}

#[test]
fn a_panic_in_a_detached_task_stops_the_process() {
    let output = child::run(|| {
        let main = || async {
            spawn(async { panic!("planted") });
            sleep(DEADLINE).await;
        };
        let _ = spawn_core("doomed".into(), allowed_cpus().unwrap()[0], main).unwrap().join();
    });
    assert_eq!(output.expect("the process outlived its core").status.code(), Some(1));
}

/// glommio parks with tasks still runnable if its time slice ends between its look at the rings and its first task.
/// So a core that keeps calling `turn` is stopped at arbitrary moments, for longer than a slice, until that has surely
/// happened.
fn assert_never_hangs<F: Future<Output = ()> + 'static>(work: fn(fn()) -> F) {
    static TURNS: AtomicU64 = AtomicU64::new(0);
    extern "C" fn stall(_: libc::c_int) {
        let pause = libc::timespec { tv_sec: 0, tv_nsec: 1_200_000 };
        // SAFETY: `nanosleep` may be called in a signal handler, and gets a valid time.
        unsafe { libc::nanosleep(&pause, std::ptr::null_mut()) };
    }
    child::passes(|| {
        // SAFETY: the handler has the right type and is safe to run at any point.
        unsafe { libc::signal(libc::SIGUSR1, stall as *const () as libc::sighandler_t) };
        let main = move || work(|| _ = TURNS.fetch_add(1, Ordering::Relaxed));
        let core = spawn_core("busy".into(), allowed_cpus().unwrap()[0], main).unwrap();
        for round in 0..400 {
            let (turns, started) = (TURNS.load(Ordering::Relaxed), Instant::now());
            while TURNS.load(Ordering::Relaxed) == turns {
                assert!(started.elapsed() < DEADLINE / 4, "the core parked with a task runnable");
                std::thread::sleep(Duration::from_micros(200));
            }
            // SAFETY: the thread is alive, since it never ends.
            unsafe { libc::pthread_kill(core.as_pthread_t(), libc::SIGUSR1) };
            std::thread::sleep(Duration::from_micros(1200 + round % 100));
        }
    });
}

#[test]
fn a_core_that_only_does_io_never_hangs() {
    assert_never_hangs(|turn| async move {
        let listener = TcpListener::new(bind_tcp(any_port(), 1).unwrap().remove(0)).unwrap();
        let mut near = TcpStream::connect(listener.local_addr()).await.unwrap();
        let mut far = listener.accept().await.0;
        loop {
            turn();
            let (read, written) = futures_util::future::join(far.read(&mut [0]), near.write(&[0])).await;
            assert_eq!((read.unwrap(), written.unwrap()), (1, 1));
        }
    });
}

#[test]
fn a_core_that_parks_just_as_its_tick_fires_never_hangs() {
    assert_never_hangs(|turn| async move {
        for micros in (5..60).cycle() {
            turn();
            sleep(Duration::from_micros(micros)).await;
        }
    });
}

#[test]
fn a_task_never_starts_inside_spawn() {
    on_core(async {
        let (sender, mut receiver) = oneshot::channel();
        runtime().spawn(async { sender.send(()).unwrap() });
        assert_eq!(receiver.try_recv(), Ok(None));
        receiver.await.unwrap();
    });
}

#[test]
fn consensus_work_overtakes_a_backlog_of_data_work() {
    const BACKLOG: u32 = 200;
    on_core(async {
        let (done, (wake, woken)) = (Rc::new(Cell::new(0)), oneshot::channel());
        let (report, reported) = oneshot::channel();
        spawn(async { wake.send(()).unwrap() });
        for _ in 0..BACKLOG {
            let done = done.clone();
            spawn(async move {
                std::thread::sleep(Duration::from_millis(1));
                done.set(done.get() + 1);
            });
        }
        spawn_in(Queue::Consensus, async move {
            woken.await.unwrap();
            report.send(done.get()).unwrap();
        });
        assert!(reported.await.unwrap() < BACKLOG);
    });
}

#[test]
fn sleeps_never_end_early() {
    on_core(async {
        let (order, runtime) = (Rc::new(RefCell::new(Vec::new())), runtime());
        let started = runtime.now();
        let base = Instant::now() + Duration::from_millis(20);
        let sleeps = [30, 10, 20].map(|ms| (ms, weirline_io::Sleep::until(base + Duration::from_millis(ms))));
        for (ms, sleep) in sleeps {
            let order = order.clone();
            spawn(async move {
                sleep.await;
                order.borrow_mut().push((ms, Instant::now()));
            });
        }
        while order.borrow().len() < 3 {
            runtime.sleep(Duration::from_millis(5)).await;
        }
        assert!(order.borrow().iter().all(|&(ms, ended)| ended >= base + Duration::from_millis(ms)));
        assert!(runtime.now() - started >= Duration::from_millis(50));
        assert_eq!(timeout(Duration::from_millis(1), sleep(Duration::MAX)).await, None);
    });
}

#[test]
fn shutdown_reaches_every_waiter_and_late_ones() {
    on_core(async {
        let shutdown = Shutdown::new();
        let trigger = shutdown.clone();
        spawn(async move { trigger.trigger() });
        let (never, ()) = futures_util::future::join(shutdown.until(sleep(Duration::MAX)), shutdown.wait()).await;
        assert_eq!(never, None);
        assert_eq!(shutdown.until(async {}).await, None);
    });
}

#[test]
fn a_mailbox_loses_nothing_and_keeps_each_sender_s_order() {
    const MESSAGES: u32 = 20_000;
    let (mailbox, mut inbox) = mailbox();
    for sender in 0..2 {
        let mailbox = mailbox.clone();
        let send_all = move || async move { (0..MESSAGES).for_each(|number| mailbox.send((sender, number))) };
        spawn_core("sender".into(), allowed_cpus().unwrap()[0], send_all).unwrap();
    }
    drop(mailbox);
    on_core(async {
        let mut next = [0, 0];
        while let Some((sender, number)) = inbox.receive().await {
            assert_eq!(number, next[sender]);
            next[sender] += 1;
        }
        assert_eq!(next, [MESSAGES; 2]);
    });
}
