//! `weirline agent`.

use serde_json::json;
use weirline_e2e::Node;

use super::{CARD, message, submit};

#[test]
fn an_agent_is_made_from_a_card_file_shown_changed_and_deleted() {
    let node = Node::start();
    let agent = |arguments: &[&str]| node.cli(&[&["agent"], arguments].concat(), b"");
    let file = node.scratch().join("card.json");
    let with_card = |action: &str, bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        agent(&[action, "a", "--card", file.to_str().unwrap()])
    };
    with_card("create", b"{\n\"version\": }").assert_fails(1, &["card.json", "line 2"]);
    with_card("create", b"{\0}\0").assert_fails(1, &["card.json", "UTF-8"]);
    with_card("create", br#"{"version": 2}"#).assert_fails(1, &["version must be a string"]);
    with_card("update", b"{}").assert_fails(1, &["there is no agent"]);
    assert_eq!(node.get("/v1/topics").json()["topics"], json!([]));

    assert!(with_card("create", "\u{feff}{\"version\": \"2\"}\r\n".as_bytes()).success().starts_with("Created"));
    agent(&["update", "a", "--description", "Zählt\u{1b}"]).success();
    let card = node.get(CARD).json();
    assert_eq!([&card["version"], &card["description"]], ["2", "Zählt\u{1b}"]);
    assert!(agent(&["show", "a"]).success().contains("Zählt\\u{1b}"));
    submit(&node, message("hello"));
    assert_eq!(agent(&["list"]).success().split_whitespace().skip(4).collect::<Vec<_>>(), ["a", "no", "1", "0"]);
    agent(&["delete", "a"]).success();
    assert_eq!(node.get("/v1/topics").json()["topics"], json!([]));
}
