//! With a test here, `cargo test --workspace` also builds the binary, which the tests in `tests/e2e` start.

use std::process::Command;

#[test]
fn the_binary_names_its_version() {
    let output = Command::new(env!("CARGO_BIN_EXE_weirline")).arg("--version").output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("weirline {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_binary_names_its_format_versions() {
    let output = Command::new(env!("CARGO_BIN_EXE_weirline")).arg("format-versions").output().unwrap();
    let printed: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(printed, serde_json::json!({"oldest": 2, "newest": 2}));
}
