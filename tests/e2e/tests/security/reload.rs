//! SIGHUP: what it applies, what it says needs a restart, and what it refuses.

use std::fs;

use weirline_e2e::{Process, Subnet, wait_until, weirline};

use super::*;

const NEW_ADMIN: &str = "the-token-that-replaces-a-leaked-one";

/// `process` must be a child of the test that it has not waited for.
pub fn reload(process: u32) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(process as libc::pid_t, libc::SIGHUP) };
}

#[test]
fn node_without_a_settings_file_survives_sighup() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = weirline(&["serve", "--http", "127.0.0.1:0", "--quic", "127.0.0.1:0", "--cores", "1"]);
    command.current_dir(&directory);
    let mut process = Process::start(command);
    wait_until("the banner", || process.stdout().contains("curl"));
    process.signal(libc::SIGHUP);
    process.wait_for_log("reloaded the settings");
    process.signal(libc::SIGTERM);
    process.finish().success();
}

#[test]
fn reload_replaces_the_admin_token_ends_the_old_ones_streams_and_names_what_needs_a_restart() {
    run(async {
        let (mut node, admin) = start(Node::builder().cores(2).settings("[http]\nconnections = 50\ndrain_ms = 900"));
        subscribe(&admin);
        let (file, process) = (node.scratch().join("node.toml"), node.process().id());
        let text = fs::read_to_string(&file).unwrap().replace("connections = 50", "");
        fs::write(&file, text + "[otlp]\nendpoint = 'http://127.0.0.1:1'\nheaders = { key = 'a-secret' }").unwrap();
        fs::write(node.scratch().join("admin.token"), NEW_ADMIN).unwrap();
        tokens::assert_streams_end(&node, ADMIN, "revoked", || reload(process)).await;
        wait_until("every core", || node.with_token(NEW_ADMIN).get("/v1/tenants").status == 200);
        node.process().wait_for_log(r#"need a restart keys="http.connections, otlp.endpoint, otlp.headers""#);
        assert!(!node.log().contains("a-secret") && !node.log().contains(NEW_ADMIN));
    });
}

#[test]
fn reload_of_settings_that_cannot_be_used_changes_nothing_and_none_turns_authentication_off() {
    let (mut node, admin) = start(Node::builder());
    let file = node.scratch().join("node.toml");
    let good = fs::read_to_string(&file).unwrap();
    fs::write(node.scratch().join("admin.token"), NEW_ADMIN).unwrap();
    for (text, logged) in [
        (format!("{good}[otlp]\nheaderz = {{ key = 'a-secret' }}"), "did you mean `headers`?"),
        (format!("{good}[auth.jwt]\nissuer = 'a'\naudience = 'b'\nkeys_file = 'absent'"), "auth.jwt.keys_file"),
        (good.split("[auth]").next().unwrap().to_owned(), r#"need a restart keys="auth.admin_token_file""#),
    ] {
        fs::write(&file, text).unwrap();
        node.process().signal(libc::SIGHUP);
        node.process().wait_for_log(logged);
        assert_eq!(
            [&admin, &node.with_token(NEW_ADMIN), &*node].map(|http| http.get("/v1/tenants").status),
            [200, 401, 401]
        );
    }
    wait_until("the count", || metric(&admin, "weirline_reload_failures_total") == Some(2));
    assert!(!node.log().contains("a-secret"));
}

#[test]
fn local_cluster_passes_a_reload_on_with_its_changed_settings() {
    let (directory, subnet) = (tempfile::tempdir().unwrap(), Subnet::claim());
    let [file, first, second] = ["shared.toml", "first", "second"].map(|name| directory.path().join(name));
    fs::write(&first, ADMIN).and_then(|()| fs::write(&second, NEW_ADMIN)).unwrap();
    fs::write(&file, format!("[auth]\nadmin_token_file = {first:?}")).unwrap();
    let mut command = weirline(&["serve", "--local-cluster", "2", "--config", "shared.toml"]);
    for (flag, address) in [("--http", subnet.http(1)), ("--quic", subnet.quic(1)), ("--peer", subnet.peer(1))] {
        command.arg(flag).arg(address.to_string());
    }
    command.current_dir(&directory);
    let mut process = Process::start(command);
    wait_until("the banner", || process.stdout().contains("curl"));

    fs::write(&file, format!("[auth]\nadmin_token_file = {second:?}")).unwrap();
    process.signal(libc::SIGHUP);
    for id in [1, 2] {
        let admin = Http::new(format!("http://{}", subnet.http(id))).with_token(NEW_ADMIN);
        wait_until("the new token", || admin.get("/v1/whoami").status == 200);
    }
    process.signal(libc::SIGTERM);
    process.finish().success();
}
