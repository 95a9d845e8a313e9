//! What a backup holds, for a program and for a person.

use std::path::Path;

use serde_json::{Value, json};
use weirline_backup::copier::Manifest;
use weirline_backup::{GroupId, TopicCopy};
use weirline_record::{PartitionId, time};

use crate::output::{self, cell, counted, items};

pub fn of(manifest: &Manifest, place: &Path) -> Value {
    let mut summary = of_topics(manifest, manifest.outline.topics.iter().filter(|topic| !topic.is_internal));
    summary["file"] = json!(place.to_string_lossy());
    summary["bytes"] = json!(place.metadata().map(|file| file.len()).ok());
    if manifest.number > 0 {
        let chunks: u64 = manifest.all_chunks().map(|(_, chunk)| chunk.bytes).sum();
        summary["backup"] = json!(manifest.number);
        summary["bytes"] = json!(chunks + manifest.snapshot_bytes);
        summary["added_bytes"] = json!(manifest.added_bytes + manifest.snapshot_bytes);
    }
    summary
}

pub fn of_topics<'a>(manifest: &Manifest, topics: impl Iterator<Item = &'a TopicCopy>) -> Value {
    let row = |topic: &TopicCopy| {
        let group = |at| GroupId { topic: topic.id, partition: PartitionId(at) };
        let events: u64 = topic.partitions.iter().zip(0..).map(|(copy, at)| manifest.events_in(group(at), copy)).sum();
        json!({"name": topic.name, "partitions": topic.partitions.len(), "events": events})
    };
    let (topics, outline) = (Vec::from_iter(topics.map(row)), &manifest.outline);
    json!({
        "cluster": outline.cluster, "taken": time::format_rfc3339(outline.taken_ms),
        "events": topics.iter().filter_map(|topic| topic["events"].as_u64()).sum::<u64>(),
        "subscriptions": outline.subscriptions, "topics": topics,
    })
}

pub fn size(bytes: &Value) -> String {
    bytesize::ByteSize(bytes.as_u64().unwrap_or(0)).display().si().to_string()
}

pub fn describe(verb: &str, summary: &Value) -> String {
    let (topics, number) = (items(&summary["topics"]), |name: &str| summary[name].as_u64().unwrap_or(0));
    let mut text = format!(
        "{verb} {} with {} and {}, as of {}",
        counted(topics.len() as u64, "topic"),
        counted(number("events"), "event"),
        counted(number("subscriptions"), "subscription"),
        cell(&summary["taken"]),
    );
    if !topics.is_empty() {
        text += &format!("\n{}", output::table_of(["name", "partitions", "events"], &summary["topics"]));
    }
    if let Some(backup) = summary["backup"].as_u64() {
        let [bytes, added] = ["bytes", "added_bytes"].map(|member| size(&summary[member]));
        text += &format!("\nBackup {backup} takes {bytes}, of which it added {added}");
    }
    text
}
