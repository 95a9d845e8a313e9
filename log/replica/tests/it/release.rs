//! What is there for tests must stay out of the binary that users run.

use std::process::Command;

const FOR_TESTS: [&str; 2] = ["simulated-disk", "planted-faults"];

/// Those of [`FOR_TESTS`] that are enabled when `package` is built alone, with these kinds of dependency.
fn test_features_of(package: &str, edges: &str) -> Vec<&'static str> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--prefix=none", "--format={f}", "--package", package, "--edges", edges])
        // It would add the features that the rest of the workspace asks for.
        .env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION")
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "cargo tree failed: {}", String::from_utf8_lossy(&output.stderr));
    FOR_TESTS.into_iter().filter(|feature| String::from_utf8_lossy(&output.stdout).contains(feature)).collect()
}

#[test]
fn binary_has_neither_the_simulated_disk_nor_planted_faults() {
    assert_eq!(test_features_of("weirline-cli", "normal,build"), [""; 0]);
    assert_eq!(test_features_of("weirline-sim", "normal,build,dev"), FOR_TESTS);
}
