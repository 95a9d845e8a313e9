//! Whether a delivery that ended in silence counts against its event.
//!
//! A timeout or a lost consumer says little: any of the events that were open may be the cause, or none. So they all
//! become suspects, and go out again in ever smaller company. An attempt is counted only for one that was alone, and
//! only if its consumer is shown to work on other events or there are none to show it with.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use weirline_cursors::Suspicion;

use super::holders::Scene;
use super::order::Puller;
use super::spans::History;

/// A crowd of suspects is split into at least this many groups, and fewer than twice as many. So up to 255 go out
/// alone, and a consumer that was lost with 65,536 deliveries is past them in as few round trips.
const GROUPS: u64 = 128;
/// After this many suspects have become dead letters with no ack between them, the consumer is the likelier cause.
const MOST_GIVEN_UP: u32 = 3;
/// With more than this many, all are forgotten until they ack again.
const TRUSTED_PULLERS: usize = 4_096;

/// What the cursors that other cores hold say of the subscriber's suspects.
#[derive(Clone, Copy, Debug, Default)]
pub struct Elsewhere {
    pub witnesses: Witnesses,
    /// It is the turn of a suspect there. A consumer that is attached at both nodes must not get both at once.
    pub goes_first: bool,
    pub last_turn: u64,
}

/// Other events that wait, and could show whether the consumer fails on everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Witnesses {
    #[default]
    None,
    /// Only such as have failed while others succeeded. They cannot shield each other for ever.
    Convicted,
    Some,
}

impl Witnesses {
    pub fn of(suspicion: Option<Suspicion>) -> Witnesses {
        if suspicion.is_some_and(|it| it.convicted) { Witnesses::Convicted } else { Witnesses::Some }
    }
}

/// What a dispatcher knows that bears on all its suspects.
#[derive(Default)]
pub(super) struct Evidence {
    /// These two are the subscriber's, as its cursor groups have them.
    pub successes: u64,
    pub given_up: u32,
    pub elsewhere: Elsewhere,
    /// A delivery that is alone here may not be alone at its consumer.
    pub shares_consumers: bool,
    pub last_turn: u64,
    /// Those that have acked an event since a pull of theirs last timed out.
    pullers: FxHashSet<Puller>,
}

pub(super) struct Ruling {
    pub counts: bool,
    pub suspicion: Option<Suspicion>,
}

impl Evidence {
    pub fn has_success_since(&self, suspicion: &Suspicion) -> bool {
        self.successes > suspicion.successes
    }

    pub fn trusts(&self, puller: Puller) -> bool {
        self.pullers.contains(&puller)
    }

    pub fn trust(&mut self, puller: Puller) {
        if self.pullers.len() >= TRUSTED_PULLERS {
            self.pullers.clear();
        }
        self.pullers.insert(puller);
    }

    /// Says whether it was trusted until now.
    pub fn distrust(&mut self, puller: Puller) -> bool {
        self.pullers.remove(&puller)
    }

    /// Puts the suspects that are made next behind all others.
    pub fn next_turn(&mut self) {
        self.last_turn = self.last_turn.max(self.elsewhere.last_turn) + 1;
    }

    /// `witnesses` are those of this node, which are looked for only if it matters.
    pub fn weigh(&self, history: History, scene: Scene, witnesses: impl FnOnce() -> Witnesses) -> Ruling {
        #[cfg(feature = "planted-faults")]
        if weirline_cursors::planted::BLAME_BYSTANDERS.get() {
            return Ruling { counts: true, suspicion: None };
        }
        if scene.passed_over {
            return Ruling { counts: true, suspicion: None };
        }
        let (before, alone) = (history.suspicion, scene.crowd == 1 && !self.shares_consumers && !scene.was_shared);
        let was = |mark: fn(&Suspicion) -> bool| before.as_ref().is_some_and(mark);
        let others_succeed = scene.proven && before.is_some_and(|it| self.has_success_since(&it));
        let (was_convicted, is_proof) = (was(|it| it.convicted), alone && others_succeed);
        let convicted = was_convicted || is_proof;
        let no_other_waits = || match witnesses().max(self.elsewhere.witnesses) {
            Witnesses::None => convicted || self.given_up < MOST_GIVEN_UP,
            Witnesses::Convicted => convicted,
            Witnesses::Some => false,
        };
        // A consumer that is stopped on its second event each time would meet the same one there again and again.
        // So the first proof puts an event at the front, to be some consumer's first.
        let goes_first = is_proof && !was_convicted;
        let suspicion = Suspicion {
            tried: !goes_first && (was(|it| it.tried) || (before.is_some() && alone)),
            turn: if goes_first { 0 } else { self.last_turn },
            company: u32::try_from(scene.crowd / GROUPS).unwrap_or(u32::MAX).max(1),
            strict: was(|it| it.strict) || (before.is_some() && !alone),
            convicted,
            successes: self.successes,
        };
        Ruling { counts: alone && !scene.was_hung && (others_succeed || no_other_waits()), suspicion: Some(suspicion) }
    }
}
