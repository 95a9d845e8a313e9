//! Named contexts, and several servers.

use std::fs::Permissions;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use weirline_e2e::{Finished, Node, Subnet, run, weirline};

use super::lines;
use super::without_node::answering;

fn at_home(home: &Path, variables: &[(&str, &str)], line: &str) -> Finished {
    let mut command = weirline(&Vec::from_iter(line.split(' ')));
    command.env("XDG_CONFIG_HOME", home).envs(variables.iter().copied());
    run(command, b"")
}

#[test]
fn a_contexts_token_goes_to_its_own_servers_alone() {
    let home = tempfile::tempdir().unwrap();
    let [(prod, at_prod), (dev, at_dev)] = [(); 2].map(|()| answering("200 OK", "{}"));
    let cli = |variables: &[(&str, &str)], line: &str| at_home(home.path(), variables, line).success();
    cli(&[("WEIRLINE_TOKEN", "hush")], &format!("context add prod --server {prod} --tenant acme --use"));
    cli(&[], "topic ls");
    let request = at_prod.try_recv().unwrap();
    assert!(request.contains("Bearer hush\r\n") && request.contains("weirline-tenant: acme"), "{request}");

    cli(&[], &format!("topic ls --server {dev}"));
    cli(&[("WEIRLINE_SERVER", &dev)], "topic ls");
    assert_eq!(at_dev.try_iter().map(|it| it.contains("hush") || it.contains("acme")).collect::<Vec<_>>(), [false; 2]);
    cli(&[("WEIRLINE_SERVER", &dev), ("WEIRLINE_TOKEN", "for-dev")], "--context prod topic ls");
    assert!(at_prod.try_recv().unwrap().contains("Bearer hush\r\n"));
    cli(&[("WEIRLINE_TOKEN", "mine")], "topic ls");
    assert!(at_prod.try_recv().unwrap().contains("Bearer mine\r\n"));

    for line in ["context ls", "context show", "context ls --json", "ctx describe prod --json"] {
        let shown = cli(&[], line);
        assert!(shown.contains(&prod) && !shown.contains("hush"), "{shown}");
    }
    assert!(cli(&[], &format!("context add prod --server {dev}")).contains("no credential"));
    cli(&[], "context rm prod");
    at_home(home.path(), &[("WEIRLINE_CONTEXT", "prod")], "topic ls").assert_fails(2, &["no context \"prod\""]);
}

#[test]
fn the_contexts_file_is_private_and_no_error_quotes_it() {
    let home = tempfile::tempdir().unwrap();
    at_home(home.path(), &[], "context add a --server 127.0.0.1:9 --token hush").success();
    let file = home.path().join("weirline/contexts.toml");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for (text, cause) in [("version = 1\ntoken = hush", "line 2"), ("version = 2", "newer weirline")] {
        std::fs::write(&file, text).unwrap();
        let refused = at_home(home.path(), &[], "context ls");
        assert!(refused.stderr.contains(cause) && !refused.stderr.contains("hush"), "{}", refused.stderr);
    }
    std::fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    at_home(home.path(), &[], "context ls").assert_fails(1, &["chmod 600"]);
}

#[test]
fn of_several_servers_one_that_is_ready_is_used() {
    let (node, subnet, silent) = (Node::start(), Subnet::claim(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (starting, requests) = answering("503 Service Unavailable", "{}");
    let dead = format!("{},{}", subnet.http(1), subnet.http(2));
    let cli = |servers: &str, line: &str| {
        let mut command = weirline(&Vec::from_iter(line.split(' ')));
        command.env("WEIRLINE_SERVER", servers);
        run(command, lines(0..2).as_bytes())
    };
    let servers = format!("{dead},{starting},{}", node.url());
    cli(&format!("{},{servers}", silent.local_addr().unwrap()), "topic add t --partitions 1").success();
    cli(&servers, "topic purge t").success();
    assert!(requests.try_iter().all(|request| request.starts_with("GET /readyz")));
    cli(&servers, "pub t").success();
    assert_eq!(cli(&servers, "tail t --from earliest -e").success().lines().count(), 2);
    cli(&servers, "topic rm t").success();
    cli(&dead, "topic ls").assert_fails(1, &[&subnet.http(1).to_string(), &subnet.http(2).to_string()]);
}

#[test]
fn every_connection_flag_has_a_variable() {
    let help = run(weirline(&["topic", "list", "--help"]), b"").success();
    let flags = help.split_once("Connection:").unwrap().1;
    assert_eq!(
        flags.matches("[env: WEIRLINE_").count(),
        flags.lines().filter(|it| it.trim().starts_with("--")).count()
    );
}
