//! `weirline log dump`: prints all that can be read, names the rest on stderr, and then fails if there was any.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use weirline_record::{Batch, Limits, Offset, json, time};
use weirline_store::Entry;
use weirline_store::offline::{Item, Reader, Source};

use super::runs;
use crate::output::{self, counted};

const WRITE_BYTES: usize = 64 << 10;

#[derive(Default)]
struct Dump {
    events: bool,
    lines: Vec<u8>,
    faults: u64,
    reader_left: bool,
}

pub async fn run(source: Source, logs: &[PathBuf], events: bool) -> anyhow::Result<()> {
    let mut dump = Dump { events, ..Dump::default() };
    for log in logs {
        match Reader::open(source.clone(), log).await {
            Ok(reader) => dump.log(log, reader).await?,
            Err(error) => dump.fault(log, error),
        }
        if dump.reader_left {
            break;
        }
    }
    ensure!(dump.faults == 0, "{} could not be read", counted(dump.faults, "part"));
    Ok(())
}

impl Dump {
    async fn log(&mut self, log: &Path, mut reader: Reader) -> anyhow::Result<()> {
        let compacted = if self.events { self.write_runs(log)? } else { Offset(0) };
        while !self.reader_left {
            match reader.next().await {
                Ok(Some(Item::Entry(entry))) if entry.offset < compacted => {}
                Ok(Some(Item::Entry(entry))) if self.events => self.write_events(log, entry),
                Ok(Some(Item::Entry(entry))) => self.write_entry(log, &entry),
                Ok(Some(Item::Damage(damage))) => self.fault(log, damage),
                Ok(None) => break,
                Err(error) => {
                    self.fault(log, error);
                    break;
                }
            }
            if self.lines.len() >= WRITE_BYTES {
                self.flush()?;
            }
        }
        self.flush()
    }

    /// Gives the offset that they reach.
    fn write_runs(&mut self, log: &Path) -> anyhow::Result<Offset> {
        let files = runs::in_order(log, |error| self.fault(log, format!("{error:#}")));
        for (_, path) in &files {
            for block in runs::read(path)?.blocks() {
                match block {
                    Ok(batches) => batches.iter().for_each(|it| self.write_batch(log, &it.batch, it.offset)),
                    Err(error) => self.fault(path, error),
                }
                self.flush()?;
                if self.reader_left {
                    return Ok(Offset(0));
                }
            }
        }
        Ok(files.last().map_or(Offset(0), |(offsets, _)| offsets.end))
    }

    fn write_entry(&mut self, log: &Path, entry: &Entry) {
        let line = serde_json::json!({
            "log": log.to_string_lossy(), "index": entry.index, "term": entry.term, "kind": entry.kind,
            "offset": entry.offset, "events": entry.events, "bytes": entry.data.len(),
            "time": time::format_rfc3339(entry.timestamp_ms),
        });
        self.lines.extend(format!("{line}\n").bytes());
    }

    fn write_events(&mut self, log: &Path, entry: Entry) {
        if entry.events == 0 {
            return;
        }
        if entry.kind == Entry::LOST {
            let events = counted(entry.events.into(), "event");
            return output::note(&format!(
                "warning: {}: a repair gave up {events} at offset {}",
                log.display(),
                entry.offset
            ));
        }
        // In a restored log, this stands for the events that had expired before the backup.
        if entry.data.is_empty() {
            return;
        }
        match Batch::validate(entry.data, &Limits::FORMAT) {
            Ok(batch) => self.write_batch(log, &batch, entry.offset),
            Err(error) => self.fault(log, format!("entry {}: {error}", entry.index)),
        }
    }

    fn write_batch(&mut self, log: &Path, batch: &Batch, offset: Offset) {
        for block in batch.blocks() {
            match block.open() {
                Ok(events) => events.iter().for_each(|event| {
                    json::write_event(event, &mut self.lines);
                    self.lines.push(b'\n');
                }),
                Err(cause) => {
                    let events = counted(block.count().into(), "event");
                    self.fault(log, format!("the batch at offset {offset}: {events} left out: {cause}"));
                }
            }
        }
    }

    fn fault(&mut self, log: &Path, cause: impl std::fmt::Display) {
        self.faults += 1;
        output::note(&format!("warning: {}: {cause}", log.display()));
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        self.reader_left |= !output::write(&self.lines)?;
        self.lines.clear();
        Ok(())
    }
}
