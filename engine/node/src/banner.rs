//! What a node says about itself: a log line at start, and on stdout how to use it once it is ready.

use std::io::Write;
use std::path::Path;

use weirline_broker::Settings;

pub(crate) fn log_start(settings: &Settings, cpus: Option<&[usize]>) {
    let told = &settings.advertised;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        node = settings.node.0,
        http = told.http,
        quic = told.quic,
        kafka = told.kafka,
        peer = settings.cluster.as_ref().map(|_| told.peer.as_str()),
        cores = settings.cores,
        cpus = cpus.map(tracing::field::debug),
        data = ?settings.data_dirs,
        "starting"
    );
    let seed = settings.cluster.as_ref().and_then(|cluster| cluster.seeds.get(&settings.node));
    if let Some(seed) = seed.filter(|&seed| *seed != told.peer) {
        tracing::warn!(
            "cluster.seeds lists this node at {seed}, but it tells others {}; both must reach it",
            told.peer
        );
    }
}

pub(crate) fn print_ready(settings: &Settings, token_file: Option<&Path>) {
    let told = &settings.advertised;
    let url = format!("{}://{}", if told.https { "https" } else { "http" }, told.http);
    let ports = if settings.cores > 1 { format!(" (the first of {} ports)", settings.cores) } else { String::new() };
    let mut text = format!("Weirline node {} is ready.\n  HTTP  {url}\n  QUIC  {}{ports}\n", settings.node, told.quic);
    if let Some(kafka) = &told.kafka {
        text += &format!("  Kafka {kafka}{ports}\n");
    }
    if settings.cluster.is_some() {
        text += &format!("  Peer  {}{ports}\n", told.peer);
    }
    text += &format!("  Web   {url}/console\n");
    for directory in &settings.data_dirs {
        text += &format!("  Data  {}\n", directory.display());
    }
    tracing::info!(url, quic = told.quic, "ready");
    print(&(text + &example(&url, token_file)));
}

/// A shell line that makes a topic and publishes to it. It names the token's file, never the token.
pub(crate) fn example(url: &str, token_file: Option<&Path>) -> String {
    let header = |path: &Path| format!(" -H \"Authorization: Bearer $(cat {})\"", shell_word(&path.to_string_lossy()));
    let curl = format!("curl{}", token_file.map(header).unwrap_or_default());
    let (topic, events) =
        (shell_word(&format!("{url}/v1/topics/demo")), shell_word(&format!("{url}/v1/topics/demo/events")));
    let event = r#"{"specversion":"1.0","id":"1","source":"/demo","type":"demo.hello","data":"hello"}"#;
    format!(
        "Make a topic and publish an event:\n  {curl} -X PUT {topic} && \
         {curl} {events} -H 'Content-Type: application/cloudevents+json' -d '{event}'\n"
    )
}

/// A closed stdout is no reason to stop serving.
pub(crate) fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

pub(crate) fn shell_word(text: &str) -> String {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/.:_-".contains(&byte));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_one_word_of_text_in_a_shell() {
        let path = "my $HOME's \"token\" `file`";
        let script = format!("printf %s {}", super::shell_word(path));
        assert_eq!(std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout, path.as_bytes());
    }
}
