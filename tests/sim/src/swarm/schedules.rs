//! Scheduled events, in a topic of their own: none is lost, doubled or early, and a cancelled one never comes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use weirline_broker::{Broker, Code, Context, Dedup, Numbered, Problem, PublishOutcome, Settings, TopicRequest};
use weirline_record::time::format_rfc3339;
use weirline_record::{DELIVER_AFTER, Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_services::schedules::{Query, Schedules};

use super::plan::{one_in, pick};
use super::recovery::{ask, demand};
use super::stage::Stage;
use crate::world::Task;

const TOPIC: &str = "timers";
const SOURCE: &str = "/timers";
const CLIENTS: usize = 2;
/// Beyond all that the clocks are stepped by, until the end.
const FAR_MS: u64 = 30 * 86_400_000;
const SEARCHED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct SchedulePlan {
    partitions: u32,
    deduplicates: bool,
    memory_bytes: usize,
    id_index_events_per_s: u64,
}

impl SchedulePlan {
    pub fn new(random: &mut Rng) -> SchedulePlan {
        SchedulePlan {
            partitions: pick(random, &[1, 1, 2]),
            deduplicates: one_in(random, 3),
            memory_bytes: pick(random, &[0, 0, 16 << 10, 64 << 20]),
            id_index_events_per_s: pick(random, &[0, 20, 400_000]),
        }
    }

    pub(super) fn apply(self, settings: &mut Settings) {
        settings.storage.schedule_memory_bytes = self.memory_bytes;
        settings.storage.id_index_events_per_s = self.id_index_events_per_s;
    }
}

/// What a client was told of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Told {
    No,
    Nothing,
    Yes,
}

#[derive(Clone, Copy, Debug)]
struct Timer {
    due_ms: u64,
    is_far: bool,
    stored: Told,
    cancelled: Told,
}

impl Timer {
    /// How often it may be there.
    fn times(self) -> std::ops::RangeInclusive<usize> {
        let must = self.stored == Told::Yes && self.cancelled == Told::No;
        usize::from(must)..=usize::from(self.stored != Told::No && self.cancelled != Told::Yes)
    }
}

/// Each event's `id` is its place here.
#[derive(Default)]
pub(super) struct Timers(RefCell<Vec<Timer>>);

fn schedules_at(stage: &Stage, broker: &Broker) -> Schedules {
    let at = broker.control().address();
    stage.cluster.node(at.node.0).services(at.core.0).expect("a client runs on it").schedules
}

pub(super) async fn set_up(stage: &Rc<Stage>, random: &mut Rng) -> Result<Vec<Task<()>>, String> {
    let Some(plan) = stage.plan.schedules else { return Ok(Vec::new()) };
    let request = TopicRequest {
        partitions: Some(plan.partitions),
        retention_ms: Some(None),
        dedup_window_ms: Some(if plan.deduplicates { 4 * FAR_MS } else { 0 }),
        ..TopicRequest::default()
    };
    ask(stage, random, async move |_, broker, context| broker.topics().put(&context, TOPIC, request).await).await?;
    Ok((0..CLIENTS).map(|client| stage.cluster.spawn(work(stage.clone(), client))).collect())
}

async fn work(stage: Rc<Stage>, client: usize) {
    let random = &mut stage.cluster.random();
    for sequence in 0.. {
        if !stage.is_stormy() {
            break;
        }
        if one_in(random, 3) {
            cancel(&stage, random).await;
        } else {
            let numbered = Numbered::new(&format!("client-{client}"), sequence).expect("both are small");
            publish(&stage, random, numbered).await;
        }
        stage.rest(random, stage.plan.pace).await;
    }
}

fn new_timer(stage: &Stage, random: &mut Rng, now_ms: u64) -> (usize, Event) {
    let (is_far, latest_ms) = (one_in(random, 4), pick(random, &[20, 500, 4_000]));
    let soon_ms = random.u64(..latest_ms);
    let due_ms = if is_far { now_ms + FAR_MS + soon_ms } else { (now_ms + soon_ms) / 10 * 10 };
    let mut timers = stage.timers.0.borrow_mut();
    let (number, key) = (timers.len(), random.u8(..4).to_string());
    timers.push(Timer { due_ms, is_far, stored: Told::No, cancelled: Told::No });
    let (id, time, data) = (number.to_string(), format_rfc3339(due_ms), vec![0; random.usize(..400)]);
    let event = EventBuilder::new(&id, SOURCE, "due").attribute(DELIVER_AFTER, &time).attribute("partitionkey", &key);
    (number, event.data(Data::Bytes(&data)).build(&Limits::default()).expect("it is within the limits"))
}

/// Sends a request until it is answered, or a few times.
async fn publish(stage: &Rc<Stage>, random: &mut Rng, numbered: Numbered) {
    let at = stage.core_near(random, None);
    let Some(broker) = stage.cluster.node(at.node.0).broker(at.core.0) else { return };
    let now_ms = broker.runtime().wall_ms();
    drop(broker);
    let (numbers, events): (Vec<usize>, Vec<Event>) =
        (0..random.usize(1..=12)).map(|_| new_timer(stage, random, now_ms)).unzip();
    for _ in 0..3 {
        let events = events.clone();
        let request = stage.call(stage.core_near(random, None), async move |_, broker, context| {
            broker.publisher().publish_numbered(&context, TOPIC, events, Dedup::Identity, Some(numbered)).await
        });
        let answer = request.await;
        for (at, &number) in numbers.iter().enumerate() {
            let told = match &answer {
                Some(Ok(_)) => Told::Yes,
                Some(Err(failure)) if failure.outcome == PublishOutcome::Rejected => Told::No,
                Some(Err(failure)) if failure.results[at].is_ok() => Told::Yes,
                _ => Told::Nothing,
            };
            let timer = &mut stage.timers.0.borrow_mut()[number];
            timer.stored = timer.stored.max(told);
        }
        // An answer may get lost too.
        if matches!(answer, Some(Ok(_))) && !one_in(random, 4) {
            return stage.count("timers: requests stored");
        }
        stage.rest(random, Duration::from_millis(600)).await;
    }
}

async fn cancel(stage: &Rc<Stage>, random: &mut Rng) {
    let Some(last) = stage.timers.0.borrow().len().checked_sub(1) else { return };
    let oldest = last.min(pick(random, &[12, 1_000]));
    let number = last - random.usize(..=oldest);
    // It could be stored after it has been looked for.
    if stage.timers.0.borrow()[number].stored != Told::Yes {
        return;
    }
    let request = stage.call(stage.core_near(random, None), async move |stage, broker, context| {
        schedules_at(&stage, &broker).cancel(&context, TOPIC, SOURCE, &number.to_string()).await
    });
    let told = match request.await {
        Some(Ok(_)) => Told::Yes,
        Some(Err(problem)) if problem.code == Code::NotFound => Told::No,
        _ => Told::Nothing,
    };
    stage.count(format!("timers: cancelled: {told:?}"));
    let timer = &mut stage.timers.0.borrow_mut()[number];
    timer.cancelled = timer.cancelled.max(told);
}

fn number_of(event: &Event) -> usize {
    event.view().id().parse().expect("the topic has only timers")
}

async fn waiting(stage: Rc<Stage>, broker: Broker, context: Context) -> Result<Vec<usize>, Problem> {
    let (schedules, mut numbers, mut after) = (schedules_at(&stage, &broker), Vec::new(), None);
    loop {
        let page = schedules.list(&context, TOPIC, Query { identity: None, after, max: 40 }).await?;
        numbers.extend(page.events.iter().map(|it| number_of(&it.event)));
        after = page.next.as_deref().map(str::parse).transpose()?;
        if after.is_none() {
            return Ok(numbers);
        }
    }
}

/// Each event's partitions, offsets and stored times.
type Places = BTreeMap<usize, Vec<(PartitionId, Offset, u64)>>;

async fn released(stage: Rc<Stage>, broker: Broker, context: Context) -> Result<Places, Problem> {
    let mut places = Places::new();
    for partition in (0..stage.plan.schedules.map_or(0, |plan| plan.partitions)).map(PartitionId) {
        let mut from = Offset(0);
        loop {
            let page = broker.topics().browse(&context, TOPIC, partition, from, usize::MAX).await?;
            for ((offset, event), &stored_ms) in page.events.iter().zip(&page.stored_ms) {
                places.entry(number_of(event)).or_default().push((partition, *offset, stored_ms));
            }
            if page.events.is_empty() {
                break;
            }
            from = page.next_offset;
        }
    }
    Ok(places)
}

/// It moves every clock a month on, so nothing may follow it.
pub(super) async fn conclude(stage: &Rc<Stage>, random: &mut Rng) -> Result<(), String> {
    if stage.plan.schedules.is_none() {
        return Ok(());
    }
    let timers = stage.timers.0.borrow().clone();
    let listing = async || {
        let listed = ask(stage, random, waiting).await?;
        for (number, timer) in timers.iter().enumerate().filter(|(_, timer)| timer.is_far) {
            let times = listed.iter().filter(|&&listed| listed == number).count();
            if !timer.times().contains(&times) {
                stage.fail(format!("scheduled event {number} is listed {times} times: {timer:?}"));
            }
        }
        Ok(())
    };
    demand(stage, "the scheduled events are listed", listing).await?;

    stage.cluster.nodes().iter().for_each(|node| node.step_wall_clock(FAR_MS as i64 * 31 / 30));
    let emptied = async || match ask(stage, random, waiting).await?.as_slice() {
        [] => Ok(()),
        left => Err(format!("{left:?} still wait")),
    };
    demand(stage, "every scheduled event is released", emptied).await?;
    let checking = async || {
        let places = ask(stage, random, released).await?;
        for number in (0..SEARCHED.min(timers.len())).map(|turn| turn * timers.len() / SEARCHED) {
            let found = ask(stage, random, async move |_, broker, context| {
                broker.finder().find(&context, TOPIC, &number.to_string(), Some(SOURCE)).await
            });
            let found = Vec::from_iter(found.await?.events.iter().map(|it| (it.partition, it.offset)));
            let stored = places.get(&number).into_iter().flatten().map(|&(partition, offset, _)| (partition, offset));
            if !stored.eq(found.iter().copied()) {
                stage.fail(format!("event {number} is found at {found:?}, and is at {:?}", places.get(&number)));
            }
        }
        for (number, timer) in timers.iter().enumerate() {
            let places = places.get(&number).map_or(&[][..], Vec::as_slice);
            if !timer.times().contains(&places.len()) {
                stage.fail(format!("scheduled event {number} is lost or doubled: {timer:?} is at {places:?}"));
            }
            if places.iter().any(|&(.., stored_ms)| stored_ms < timer.due_ms) {
                stage.fail(format!("scheduled event {number} is early: {timer:?} is at {places:?}"));
            }
            places.iter().for_each(|_| stage.count("timers: released"));
        }
        Ok(())
    };
    demand(stage, "the released events can be read", checking).await
}
