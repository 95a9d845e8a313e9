//! `weirline tail`: prints a topic's events without a subscription. It moves no cursor, and leaves nothing behind.
//!
//! Each round asks where the partitions end, and reads those that have grown, merged by the time they were stored.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::value::RawValue;
use weirline_filter::{Filter, FilterLimits};
use weirline_record::{Limits, json};

use super::subscription::Filters;
use super::topic;
use crate::admin::{Admin, status_of};
use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::output::{self, cell, counted, items};
use crate::values;

/// The least time between two rounds that find nothing.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a run that is meant to end waits for a server or a partition that has gone.
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);
const PAGE_EVENTS: u64 = 1_000;
/// Partitions are merged together until their pages have this many bytes, and then the next ones.
const MERGE_BYTES: usize = 128 << 20;
const WRITE_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// earliest, latest, an RFC 3339 time, or 1h for an hour ago
    #[arg(long, visible_alias = "since", value_name = "POSITION", default_value = "latest", value_parser = values::position)]
    from: String,
    /// End after printing this many events
    #[arg(long, short = 'n', value_name = "N")]
    max: Option<u64>,
    /// End at the events that are stored now, and wait for no more
    #[arg(long, short)]
    exit_at_end: bool,
    /// Read only these partitions, separated by commas
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    partition: Vec<u64>,
    #[command(flatten)]
    filters: Filters,
    /// Print {"partition", "offset", "stored_at", "event"} in place of the bare event
    #[arg(long)]
    envelope: bool,
    /// Print only each event's data
    #[arg(long, conflicts_with = "envelope")]
    raw: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct Page {
    events: VecDeque<Stored>,
    next_offset: u64,
    #[serde(default)]
    unreadable: Vec<Unreadable>,
}

#[derive(Deserialize)]
struct Unreadable {
    from: u64,
    to: u64,
    reason: String,
}

#[derive(Deserialize)]
struct Stored {
    offset: u64,
    /// In UTC with three decimals, so it sorts as text.
    stored_at: String,
    event: Box<RawValue>,
}

/// One partition, and how far it has been read.
#[derive(Default)]
struct Place {
    /// In a compacted topic, the partition's start. An offset beyond it that has no event is only a hole.
    holes_from: Option<u64>,
    partition: u64,
    /// `None` until the first read, or from `latest` until the partition's end is known.
    next: Option<u64>,
    /// The time to start from, until an event that late has been found.
    since: Option<String>,
    /// As of this round.
    end: u64,
    /// Under `--exit-at-end`: the first end that was known.
    last: Option<u64>,
    unprinted: VecDeque<Stored>,
}

struct Tail {
    admin: Admin,
    arguments: Arguments,
    filter: Filter,
    /// The events still to print; 0 also once the reader has left.
    wanted: u64,
    lines: Vec<u8>,
    /// Why this round is not complete.
    trouble: Option<anyhow::Error>,
}

pub fn run(mut arguments: Arguments) -> anyhow::Result<()> {
    let filters = std::mem::take(&mut arguments.filters).list().map_or("[]".to_owned(), |list| list.to_string());
    let filter = Filter::compile(&filters, &FilterLimits::default())?;
    filter.check_can_match()?;
    let (admin, wanted) = (Admin::new(&arguments.connection)?, arguments.max.unwrap_or(u64::MAX));
    let tail = Tail { admin, arguments, filter, wanted, lines: Vec::new(), trouble: None };
    connection::block_on(async {
        let mut interrupt = Interrupt::watch()?;
        tokio::select! {
            ended = tokio::task::spawn_blocking(|| tail.follow()) => ended?,
            () = interrupt.wait() => Ok(()),
        }
    })
}

impl Tail {
    fn follow(mut self) -> anyhow::Result<()> {
        let (mut places, mut failing_since) = (self.places()?, None);
        loop {
            let started = Instant::now();
            let active = self.find_ends(&mut places)?;
            let asked_for = started.elapsed();
            self.merge(&mut places, &active)?;
            self.flush()?;
            let trouble = self.trouble.take();
            if self.wanted == 0 || (self.arguments.exit_at_end && trouble.is_none()) {
                return Ok(());
            }
            let is_quiet = active.is_empty() || trouble.is_some();
            let is_bounded = self.arguments.exit_at_end || self.arguments.max.is_some();
            match (trouble, failing_since) {
                (None, _) => failing_since = None,
                (Some(error), None) => {
                    output::note(&format!("warning: {error:#}; trying again"));
                    failing_since = Some(started);
                }
                (Some(error), Some(since)) if is_bounded && since.elapsed() > RECONNECT_LIMIT => return Err(error),
                (Some(_), Some(_)) => {}
            }
            if is_quiet {
                // A wide topic costs its node more to describe, so it is asked less often.
                std::thread::sleep(PAUSE.max(asked_for.min(Duration::from_secs(1)) * 4));
            }
        }
    }

    fn places(&self) -> anyhow::Result<Vec<Place>> {
        let Arguments { topic, from, partition: chosen, .. } = &self.arguments;
        let view = self.admin.get(&topic::path(topic))?.json()?;
        let count = view["partitions"].as_u64().context("the answer is no topic; is that a Weirline node?")?;
        ensure!(chosen.iter().all(|&it| it < count), "topic {topic} has {}, from 0", counted(count, "partition"));
        let mut places = Vec::new();
        for partition in (0..count).filter(|partition| chosen.is_empty() || chosen.contains(partition)) {
            let end = view["partition_states"][partition as usize]["end_offset"].as_u64();
            let since = Some(from.clone()).filter(|from| from != "earliest" && from != "latest");
            places.push(Place { partition, next: end.filter(|_| from == "latest"), since, ..Place::default() });
        }
        // An empty topic is never read, and must not hide that the caller may not read it.
        self.admin.get(&format!("{}/partitions/{}/events?max=0", topic::path(topic), places[0].partition))?;
        Ok(places)
    }

    /// The places that have grown.
    fn find_ends(&mut self, places: &mut Vec<Place>) -> anyhow::Result<Vec<usize>> {
        let Some(view) = self.get::<serde_json::Value>(&topic::path(&self.arguments.topic))? else {
            return Ok(Vec::new());
        };
        let (states, mut active) = (items(&view["partition_states"]), Vec::new());
        if self.arguments.partition.is_empty() {
            let added = |partition| Place { partition: partition as u64, next: Some(0), ..Place::default() };
            places.extend((places.len()..states.len()).map(added));
        }
        for (index, place) in places.iter_mut().enumerate() {
            let state = states.get(place.partition as usize).context("the topic was deleted, and made again")?;
            let Some(end) = state["end_offset"].as_u64() else {
                self.trouble = Some(anyhow!("partition {}: {}", place.partition, cell(&state["problem"])));
                continue;
            };
            if place.next > Some(end) {
                let partition = place.partition;
                self.trouble =
                    Some(anyhow!("partition {partition} ends before what was read; was the topic made again?"));
            }
            let has_holes = view["compact"] == true || state["compacted_offset"].is_u64();
            place.holes_from = state["start_offset"].as_u64().filter(|_| has_holes);
            place.end = if self.arguments.exit_at_end { *place.last.get_or_insert(end) } else { end };
            place.next = place.next.or((self.arguments.from == "latest").then_some(end));
            active.extend((place.next.unwrap_or(0) < place.end).then_some(index));
        }
        Ok(active)
    }

    /// Prints the places' events up to their ends.
    fn merge(&mut self, places: &mut [Place], active: &[usize]) -> anyhow::Result<()> {
        let (mut active, mut heads) = (active.iter(), BinaryHeap::new());
        while self.wanted > 0 && active.len() > 0 {
            let mut bytes = 0;
            while let Some(&index) = (bytes < MERGE_BYTES).then(|| active.next()).flatten() {
                heads.extend(self.head(&mut places[index])?.map(|time| Reverse((time, index))));
                bytes += places[index].unprinted.iter().map(|stored| stored.event.get().len()).sum::<usize>();
            }
            while let Some(Reverse((_, index))) = heads.pop().filter(|_| self.wanted > 0) {
                let place = &mut places[index];
                let stored = place.unprinted.pop_front().expect("it has a head");
                self.print(place.partition, &stored)?;
                heads.extend(self.head(place)?.map(|time| Reverse((time, index))));
            }
        }
        Ok(())
    }

    /// When the place's next event was stored. It reads a page if it must.
    fn head(&mut self, place: &mut Place) -> anyhow::Result<Option<String>> {
        let (mut next, partition) = (place.next.unwrap_or(0), place.partition);
        while place.unprinted.is_empty() && next < place.end && self.wanted > 0 {
            let start = match &place.since {
                Some(time) => format!("since={}", utf8_percent_encode(time, NON_ALPHANUMERIC)),
                None => format!("offset={next}"),
            };
            let max = if self.filter.is_empty() { self.wanted.min(PAGE_EVENTS) } else { PAGE_EVENTS };
            let path =
                format!("{}/partitions/{partition}/events?{start}&max={max}", topic::path(&self.arguments.topic));
            self.flush()?;
            let Some(mut page) = self.get::<Page>(&path)? else { return Ok(None) };
            let firsts = [page.events.front().map(|it| it.offset), page.unreadable.first().map(|it| it.from)];
            let first = firsts.into_iter().flatten().fold(page.next_offset, u64::min);
            for Unreadable { from, to, reason } in &page.unreadable {
                output::note(&format!(
                    "warning: offsets {from} up to {to} of partition {partition} cannot be read: {reason}"
                ));
            }
            let lost_to = place.holes_from.map_or(first, |start| start.min(first));
            if place.next.is_some() && place.since.is_none() && lost_to > next {
                let events = counted(lost_to - next, "event");
                output::note(&format!(
                    "warning: partition {partition} no longer holds {events}, from offset {next} up to {lost_to}"
                ));
            }
            place.since.take_if(|_| first < page.next_offset);
            // The next round's events may be later than those that other partitions have by then.
            page.events.retain(|stored| stored.offset < place.end);
            (place.unprinted, next) = (page.events, page.next_offset.min(place.end).max(first));
            place.next = Some(next);
            if first == page.next_offset {
                break;
            }
        }
        Ok(place.unprinted.front().map(|stored| stored.stored_at.clone()))
    }

    /// `None` after a failure that may pass.
    fn get<T: serde::de::DeserializeOwned>(&mut self, path: &str) -> anyhow::Result<Option<T>> {
        match self.admin.get(path) {
            Ok(answer) => answer.parse().map(Some),
            Err(error) if status_of(&error).is_some_and(|status| status < 500 && status != 429) => Err(error),
            Err(error) => {
                self.trouble = Some(error);
                Ok(None)
            }
        }
    }

    fn print(&mut self, partition: u64, Stored { offset, stored_at, event }: &Stored) -> anyhow::Result<()> {
        let event = json::parse_event(event.get().as_bytes(), &Limits::FORMAT)
            .with_context(|| format!("cannot read offset {offset} of partition {partition}"))?;
        if !self.filter.matches(event.view()) {
            return Ok(());
        }
        if self.arguments.envelope {
            let time = serde_json::Value::from(stored_at.as_str());
            self.lines
                .extend(format!(r#"{{"partition":{partition},"offset":{offset},"stored_at":{time},"event":"#).bytes());
            json::write_event(event.view(), &mut self.lines);
            self.lines.extend_from_slice(b"}\n");
        } else {
            output::push_event(event.view(), self.arguments.raw, &mut self.lines);
        }
        self.wanted -= 1;
        if self.lines.len() >= WRITE_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        if !output::write(&std::mem::take(&mut self.lines))? {
            self.wanted = 0;
        }
        Ok(())
    }
}
