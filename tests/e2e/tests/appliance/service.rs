use std::os::unix::net::UnixDatagram;

use weirline_e2e::{DEADLINE, Node, Process, run, weirline};

/// What the node says, up to and including the first message that holds `wanted`.
fn hear(systemd: &UnixDatagram, wanted: &str) -> String {
    let (mut heard, mut buffer, started) = (String::new(), [0; 512], std::time::Instant::now());
    while !heard.contains(wanted) {
        assert!(started.elapsed() < DEADLINE, "no {wanted} in {heard}");
        let length = systemd.recv(&mut buffer).unwrap();
        heard += str::from_utf8(&buffer[..length]).unwrap();
    }
    heard
}

#[test]
fn systemd_hears_ready_only_once_the_cluster_has_formed_and_is_asked_for_patience_until_then() {
    let mut cluster = Node::builder().build_cluster(2);
    let path = cluster[1].scratch().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut command = cluster[1].serve_command();
    command.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "800000");
    let mut node = Process::start(command);

    let alone = [(); 3].map(|()| hear(&systemd, "EXTEND_TIMEOUT_USEC=800000")).concat();
    assert!(!alone.contains("READY=1"), "{alone}");
    cluster[2].launch();
    hear(&systemd, "READY=1");
    hear(&systemd, "WATCHDOG=1");
    node.signal(libc::SIGTERM);
    hear(&systemd, "STOPPING=1");
    node.finish().success();
}

#[test]
fn each_command_has_a_manual_page() {
    let directory = tempfile::tempdir().unwrap();
    let pages = directory.path().join("man1");
    run(weirline(&["man", pages.to_str().unwrap()]), b"").success();
    for (page, part) in [("weirline", "doctor"), ("weirline-serve", "config"), ("weirline-topic-create", "partitions")]
    {
        assert!(std::fs::read_to_string(pages.join(format!("{page}.1"))).unwrap().contains(part), "{page}");
    }
}
