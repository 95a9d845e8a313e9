//! The log in its JSON form.

use serde_json::Value;
use weirline_e2e::{Node, Process, wait_until};

#[test]
fn json_log_has_one_object_a_line_with_fields_of_its_own() {
    let node = Node::builder().argument("--log-format=json").build();
    let mut command = node.serve_command();
    command.env("WEIRLINE_LOG", "info,weirline_http=debug");
    let mut process = Process::start(command);
    wait_until("the node", || node.is_ready());
    node.with_token("a-secret").get("/v1/topics/absent").expect(404);
    process.signal(libc::SIGTERM);
    let log = process.finish().stderr;
    let records: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for record in &records {
        assert!(
            ["timestamp", "level", "message", "target", "threadName"].iter().all(|key| record[key].is_string()),
            "{record}"
        );
    }
    assert!(records.iter().any(|record| record["message"] == "starting" && record["node"] == 1), "{log}");
    assert!(records.iter().any(|record| record["operation"] == "getTopic" && record["status"] == 404), "{log}");
    assert!(!log.contains("a-secret"));
}
