//! A node that cannot start says what is wrong and how to mend it, and exits.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;

use weirline_e2e::{Finished, Node, Subnet, run, weirline};

fn serve_with(node: &Node, arguments: &[&str]) -> Finished {
    let mut command = node.serve_command();
    command.args(arguments);
    run(command, b"")
}

#[test]
fn a_data_directory_in_use_names_the_process_and_leaves_it_serving() {
    let (mut first, second) = (Node::start(), Node::builder().build());
    let holder = format!("in use by process {}", first.process().id());
    serve_with(&second, &["--data-dir", first.data_dir().to_str().unwrap()]).assert_fails(1, &[&holder, "--data-dir"]);
    assert!(first.is_ready());
}

#[test]
fn another_node_s_http_port_is_in_use_however_many_cores_share_it() {
    let (first, second) = (Node::builder().cores(2).start(), Node::builder().cores(2).build());
    let address = first.http_address().to_string();
    serve_with(&second, &["--http", &address]).assert_fails(1, &[&format!("TCP port {address} is in use")]);
}

#[test]
fn another_program_s_ports_are_in_use() {
    let node = Node::builder().cores(2).build();
    let tcp = TcpListener::bind(node.http_address()).unwrap();
    serve_with(&node, &[]).assert_fails(1, &[&format!("TCP port {} is in use", node.http_address())]);
    drop(tcp);
    let udp = UdpSocket::bind((node.quic_address().ip(), node.quic_address().port() + 1)).unwrap();
    serve_with(&node, &[]).assert_fails(1, &[&format!("UDP port {} is in use", udp.local_addr().unwrap())]);
}

#[test]
fn too_little_memlock_is_explained() {
    let node = Node::builder().build();
    let mut command = node.serve_command();
    // SAFETY: the closure makes one system call, with a valid limit, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 });
            Ok(())
        })
    };
    run(command, b"").assert_fails(1, &["memlock limit is 64 KiB", "ulimit -l"]);
}

#[test]
fn topic_beyond_the_limit_on_descriptors_is_refused_and_the_largest_within_it_works() {
    let mut node = Node::builder().cores(2).build();
    let mut command = node.serve_command();
    // SAFETY: the closure makes one system call, with a valid limit, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 128, rlim_max: 128 });
            Ok(())
        })
    };
    node.launch_as(command);
    node.wait_ready();
    let create = |partitions| node.cli(&["topic", "create", "t", "--partitions", partitions], b"");
    create("200").assert_fails(1, &["may open 128 file descriptors", "ulimit -n"]);
    create("31").assert_fails(1, &["file descriptors"]);
    create("30").success();
    node.publish("t", &Vec::from_iter((0..200).map(|id| weirline_e2e::event(id, &id.to_string()))));
}

#[test]
fn an_unsecured_address_outside_loopback_is_refused_before_anything_is_written() {
    // The address is reserved for documentation, so no machine has it and nothing can ever listen there.
    let node = Node::builder().argument("--http=192.0.2.1:7680").build();
    serve_with(&node, &[]).assert_fails(1, &["outside the loopback range", "TLS", "authentication", "--insecure"]);
    assert!(!node.data_dir().exists());
}

#[test]
fn a_mistake_in_the_file_names_the_file_the_line_and_the_nearest_key() {
    let node = Node::builder().settings("[limits]\nevnt_bytes = 1").build();
    serve_with(&node, &[]).assert_fails(1, &["node.toml", "line 9", "evnt_bytes", "did you mean `event_bytes`?"]);
}

#[test]
fn missing_files_are_named() {
    run(weirline(&["serve", "--config", "/nonexistent/node.toml"]), b"").assert_fails(1, &["/nonexistent/node.toml"]);
    for (table, setting) in [
        ("[auth]\nadmin_token_file = '/nonexistent/file'", "auth.admin_token_file"),
        ("[tls]\ncertificate_file = '/nonexistent/file'\nkey_file = 'key'", "tls.certificate_file"),
    ] {
        serve_with(&Node::builder().settings(table).build(), &[]).assert_fails(1, &[setting, "/nonexistent/file"]);
    }
}

#[test]
fn wrong_flags_are_usage_errors() {
    let node = Node::builder().build();
    serve_with(&node, &["--cores", "0"]).assert_fails(2, &["--cores"]);
    serve_with(&node, &["--http", "7680"]).assert_fails(2, &["such as 127.0.0.1:7680"]);
}

#[test]
fn another_node_s_data_directory_is_refused() {
    let (mut node, subnet) = (Node::start(), Subnet::claim());
    node.stop();
    let file = node.scratch().join("other.toml");
    let addresses = format!("http = '{}'\r\nquic = '{}'", subnet.http(1), subnet.quic(1));
    std::fs::write(&file, format!("\u{feff}[node]\r\nid = 2\r\ndata_dir = {:?}\r\n{addresses}", node.data_dir()))
        .unwrap();
    run(weirline(&["serve", "--config", file.to_str().unwrap()]), b"").assert_fails(1, &["belongs to node 1"]);
}
