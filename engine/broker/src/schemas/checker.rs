//! Holding publishes to their topic's schemas, without holding up the core.
//!
//! An ordinary event is checked on the core, a few at a time. Compiling, and any event that needs more steps than its size
//! allows there, go to another thread: one piece of work at a time for each tenant, so that none waits for another's.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use futures_util::lock::Mutex;
use weirline_control::{Schema, Topic};
use weirline_core::{Code, Core, Problem, Report, tenant_name};
use weirline_record::{Attributes, Block, Data, Event, TenantId, TopicId};
use weirline_schema::{CompiledSchema, Violation};

/// What an event may take on the core, and for each byte of its data.
const QUICK_STEPS: (u64, u64) = (4_000, 16);
/// What a publish may take on the other thread: to begin with, more for each byte, and at most.
const SLOW_STEPS: (u64, u64, u64) = (4 << 20, 256, 128 << 20);
/// The core turns to other work after so many steps or bytes.
const TURN: u64 = 64 << 10;
/// Larger data is parsed on the other thread.
const QUICK_BYTES: usize = 128 << 10;
/// Of the compiled schemas that a core keeps.
const CACHE_BYTES: usize = 128 << 20;

/// The events of a publish. It shares their bytes.
pub(crate) enum Submitted {
    Blocks(Vec<Block>),
    Events(Vec<Event>),
}

struct Cached {
    text: Arc<str>,
    compiled: Arc<CompiledSchema>,
    used: u64,
}

pub(crate) struct Checker {
    core: Rc<Core>,
    cache: RefCell<BTreeMap<TopicId, BTreeMap<String, Cached>>>,
    uses: Cell<u64>,
    turns: RefCell<BTreeMap<TenantId, Weak<Mutex<()>>>>,
    refusals: RefCell<BTreeMap<TopicId, u64>>,
}

/// What one publish has used so far.
struct Effort {
    /// Since the core last did other work.
    in_turn: u64,
    slow_left: u64,
    /// What `slow_left` may yet be raised by.
    slow_reserve: u64,
}

impl Checker {
    pub fn new(core: &Rc<Core>) -> Rc<Checker> {
        let (cache, uses, turns, refusals) = Default::default();
        let checker = Rc::new(Checker { core: core.clone(), cache, uses, turns, refusals });
        core.view.on_change(&checker, |checker, change| {
            let state = checker.core.view.state();
            for group in change.placed.iter().filter(|group| state.topics.get(group.topic).is_none()) {
                checker.cache.borrow_mut().remove(&group.topic);
                checker.refusals.borrow_mut().remove(&group.topic);
            }
        });
        checker
    }

    pub fn report(&self, out: &mut Report) {
        let state = self.core.view.state();
        let family = out.counter("schema_refusals", "Publishes that were refused because an event broke its schema");
        for (topic, count) in
            self.refusals.borrow().iter().filter_map(|(&id, count)| Some((state.topics.get(id)?, count)))
        {
            family.with(&[("tenant", &tenant_name(&state, topic.tenant)), ("topic", &topic.name)], *count);
        }
    }

    /// Refuses the first event whose data breaks the schema of its type.
    pub async fn check(&self, topic: &Topic, submitted: Submitted) -> Result<(), Problem> {
        let mut effort = Effort { in_turn: 0, slow_left: SLOW_STEPS.0, slow_reserve: SLOW_STEPS.2 - SLOW_STEPS.0 };
        let checked = async {
            match submitted {
                Submitted::Events(events) => {
                    for (event, index) in events.iter().map(Event::view).zip(0..) {
                        self.check_event(topic, (event.event_type(), event.data()), index, &mut effort).await?;
                    }
                }
                Submitted::Blocks(blocks) => {
                    let (mut first, has_schema) =
                        (0, |event: Attributes<'_>| topic.schemas.contains_key(event.event_type()));
                    for block in blocks {
                        if block.iter().any(has_schema) {
                            let events = block.open()?;
                            for (event, index) in events.iter().zip(first..) {
                                self.check_event(topic, (event.event_type(), event.data()), index, &mut effort).await?;
                            }
                            self.count_turn(&mut effort, block.size() as u64 / 8).await;
                        }
                        first += block.count();
                    }
                }
            }
            Ok::<_, Problem>(())
        };
        checked.await.inspect_err(|_| *self.refusals.borrow_mut().entry(topic.id).or_default() += 1)
    }

    async fn check_event(
        &self,
        topic: &Topic,
        (event_type, data): (&str, Data<'_>),
        index: u32,
        effort: &mut Effort,
    ) -> Result<(), Problem> {
        let Some(schema) = topic.schemas.get(event_type) else { return Ok(()) };
        let data = match data {
            // It deletes its key.
            Data::Absent if topic.settings.compact => return Ok(()),
            Data::Absent => &b"null"[..],
            data => data.bytes(),
        };
        let compiled = match self.cached(topic.id, event_type, schema) {
            Some(compiled) => compiled,
            None => Box::pin(self.compile(topic, event_type, schema)).await?,
        };
        let (bytes, mut verdict) = (data.len() as u64, Err(Violation::TooCostly));
        if compiled.is_quick() && data.len() <= QUICK_BYTES {
            let allowed = QUICK_STEPS.0 + QUICK_STEPS.1 * bytes;
            let mut left = allowed;
            verdict = compiled.check(data, &mut left);
            self.count_turn(effort, allowed - left + bytes).await;
        }
        if matches!(verdict, Err(Violation::TooCostly | Violation::Unexplained)) {
            let more = (SLOW_STEPS.1 * bytes).min(effort.slow_reserve);
            effort.slow_reserve -= more;
            let (data, mut left) = (data.to_vec(), effort.slow_left + more);
            let work = move || {
                let verdict = compiled.check(&data, &mut left);
                (verdict, left)
            };
            (verdict, effort.slow_left) = Box::pin(self.aside(topic.tenant, work)).await;
        }
        verdict.map_err(|violation| {
            let version = schema.version;
            let detail = format!("its data breaks version {version} of the schema for {event_type:?}: {violation}");
            Problem::new(Code::InvalidEvent, detail).at_event(index)
        })
    }

    async fn count_turn(&self, effort: &mut Effort, steps: u64) {
        effort.in_turn += steps;
        if effort.in_turn > TURN {
            effort.in_turn = 0;
            self.core.runtime.yield_now().await;
        }
    }

    fn cached(&self, topic: TopicId, event_type: &str, schema: &Schema) -> Option<Arc<CompiledSchema>> {
        let mut cache = self.cache.borrow_mut();
        let cached = cache.get_mut(&topic)?.get_mut(event_type)?;
        // A snapshot of the control state brings the same text in another place.
        if !Arc::ptr_eq(&cached.text, &schema.text) {
            cached.text = Some(schema.text.clone()).filter(|text| *text == cached.text)?;
        }
        cached.used = self.uses.replace(self.uses.get() + 1);
        Some(cached.compiled.clone())
    }

    async fn compile(&self, topic: &Topic, event_type: &str, schema: &Schema) -> Result<Arc<CompiledSchema>, Problem> {
        let turn = self.turn_of(topic.tenant);
        let _turn = turn.lock().await;
        if let Some(compiled) = self.cached(topic.id, event_type, schema) {
            return Ok(compiled);
        }
        let text = schema.text.clone();
        let compiled =
            Arc::new(self.core.runtime.offload(move || CompiledSchema::new(&text)).await.map_err(|cause| {
                Problem::unavailable(format!("this node cannot compile the schema for {event_type:?}: {cause}"))
            })?);
        let cached = Cached { text: schema.text.clone(), compiled: compiled.clone(), used: self.uses.get() };
        self.make_room(compiled.memory_bytes());
        self.cache.borrow_mut().entry(topic.id).or_default().insert(event_type.to_owned(), cached);
        Ok(compiled)
    }

    /// Drops the schemas that have gone unused for longest.
    fn make_room(&self, mut bytes: usize) {
        let mut cache = self.cache.borrow_mut();
        let mut uses =
            Vec::from_iter(cache.values().flat_map(BTreeMap::values).map(|it| (it.used, it.compiled.memory_bytes())));
        uses.sort_unstable();
        let is_beyond = |&(_, more): &(u64, usize)| {
            bytes += more;
            bytes > CACHE_BYTES
        };
        if let Some((dropped, _)) = uses.into_iter().rfind(is_beyond) {
            cache.values_mut().for_each(|schemas| schemas.retain(|_, cached| cached.used > dropped));
        }
    }

    /// Does `work` on another thread, once the tenant's earlier work has ended.
    pub async fn aside<T: Send + 'static>(&self, tenant: TenantId, work: impl FnOnce() -> T + Send + 'static) -> T {
        let turn = self.turn_of(tenant);
        let _turn = turn.lock().await;
        self.core.runtime.offload(work).await
    }

    fn turn_of(&self, tenant: TenantId) -> Rc<Mutex<()>> {
        let mut turns = self.turns.borrow_mut();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&tenant).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(tenant, Rc::downgrade(&turn));
        turn
    }
}
