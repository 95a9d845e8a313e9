//! Wrong usage, and servers that are absent, redirect or are not Weirline.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use weirline_e2e::{Finished, Subnet, run, weirline};

use super::lines;

fn cli_at(server: &str, line: &str) -> Finished {
    let mut command = weirline(&line.split(' ').collect::<Vec<_>>());
    command.env("WEIRLINE_SERVER", server).env("WEIRLINE_TOKEN", "secret\n");
    run(command, lines(0..1).as_bytes())
}

/// A server that gives every request one answer. Returns its URL, and the requests as they come.
pub fn answering(status_and_headers: &str, body: &str) -> (String, mpsc::Receiver<String>) {
    let answer =
        format!("HTTP/1.1 {status_and_headers}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            let mut request = String::new();
            while stream.read_line(&mut request).unwrap() > "\r\n".len() {}
            let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            (&mut stream).take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
            let _ = sender.send(request);
            stream.get_mut().write_all(answer.as_bytes()).unwrap();
        }
    });
    (url, requests)
}

#[test]
fn wrong_usage_exits_2_and_sends_nothing() {
    let (server, requests) = answering("200 OK", "{}");
    for (line, named) in [
        ("topics", "topic"),
        ("topic delete a/b", "letters, digits"),
        ("topic create t --retention 30", "unit"),
        ("subscription create t s --mode queue", "load_balance"),
        ("subscription seek t s", "--to"),
        ("consume t", "--subscription"),
        ("consume t --subscription s --idle-exit nan", "seconds"),
        ("dlq purge t s --offsets 1", "--partition"),
        ("topic list --server ftp://127.0.0.1", "HTTP address"),
    ] {
        cli_at(&server, line).assert_fails(2, &[named]);
    }
    assert!(requests.try_recv().is_err());
}

#[test]
fn an_absent_server_or_file_is_named() {
    let subnet = Subnet::claim();
    let server = subnet.http(1).to_string();
    for line in ["topic list", "cluster status", "publish t", "consume t --subscription s"] {
        cli_at(&server, line).assert_fails(1, &[&format!("cannot reach http://{server}")]);
    }
    cli_at(&server, "publish t absent.jsonl").assert_fails(1, &["cannot open absent.jsonl"]);
    cli_at(&server, "publish t .").assert_fails(1, &["is a directory"]);
    cli_at(&server, "topic list --ca Cargo.toml").assert_fails(1, &["holds no PEM certificate"]);
}

#[test]
fn a_redirect_is_followed_with_the_method_the_token_and_the_body() {
    let (holder, requests) = answering("200 OK", r#"{"replayed":2}"#);
    let (server, _) = answering(&format!("307 Temporary Redirect\r\nlocation: {holder}/there"), "");
    assert_eq!(cli_at(&server, "dlq replay t s --partition 1").success(), "Replayed 2 dead letters\n");
    let request = requests.recv().unwrap();
    assert!(request.starts_with("POST /there ") && request.ends_with(r#"{"partition":1}"#), "{request}");
    assert!(request.contains("authorization: Bearer secret\r\n"), "{request}");
}

#[test]
fn endless_redirects_end() {
    let (server, _) = answering("307 Temporary Redirect\r\nlocation: /again", "");
    cli_at(&server, "topic list").assert_fails(1, &["redirected the request more than"]);
}

#[test]
fn a_problem_is_one_line() {
    let (server, _) = answering("409 Conflict", r#"{"code":"conflict","detail":"it has\n8 partitions"}"#);
    let finished = cli_at(&server, "topic create t --json");
    assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(1), ""));
    assert_eq!(finished.stderr, "error: it has\\n8 partitions (409 conflict)\n");
}

#[test]
fn another_kind_of_server_is_recognised() {
    for status in ["200 OK", "404 Not Found"] {
        let (server, _) = answering(status, "<html></html>");
        for line in ["topic list", "publish t"] {
            cli_at(&server, line).assert_fails(1, &["is that a Weirline node?"]);
        }
    }
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(weirline(&["completions", shell]), b"").success().contains("idle-exit"));
    }
}
