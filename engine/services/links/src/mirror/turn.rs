//! One core's right to change a link's mirrors. What it proposes after another has claimed the link is refused.

use std::cell::Cell;
use std::rc::Rc;

use weirline_broker::service::{Retry, unexpected};
use weirline_broker::{Broker, Problem};
use weirline_control::audit::Record;
use weirline_control::links::{History, Link, LinkCommand, Over, Step};
use weirline_control::{Command, Outcome};

use super::connection::Connection;
use crate::protocol::Many;

/// All that one round has to hand.
pub(super) struct Round<'a> {
    pub broker: &'a Broker,
    pub link: &'a Link,
    pub turn: &'a Turn,
    pub source: Rc<Connection>,
    pub history: History,
    /// The name of the link's subscriptions at the source.
    pub hold: String,
    pub wildcards: Vec<Many>,
}

impl Round<'_> {
    /// The source's subscriptions over many topics.
    pub fn many(&self) -> impl Iterator<Item = (Over, &Many)> {
        self.wildcards.iter().map(|many| (Over::Pattern(many.pattern.clone(), self.history), many))
    }

    pub async fn step(&self, step: Step, record: Option<Record>) -> Result<Outcome, Problem> {
        let command = LinkCommand::Step { link: self.link.id, turn: self.turn.number, step: Box::new(step) };
        let outcome = self.broker.control().propose(Command::Link(command).audited(record)).await;
        if outcome.as_ref().is_err_and(Problem::outcome_unknown) {
            self.turn.is_spent.set(true);
        }
        outcome
    }
}

pub(super) struct Turn {
    number: u64,
    writes: Cell<u64>,
    /// A step may yet commit, out of order. Only a new claim rules that out.
    is_spent: Cell<bool>,
}

impl Turn {
    pub async fn claim(broker: &Broker, link: &Link) -> Result<Turn, Problem> {
        match broker.control().propose_with(Command::Link(LinkCommand::Claim(link.id)), Retry::Always).await? {
            Outcome::Link { turn, .. } => Ok(Turn { number: turn, writes: Cell::new(0), is_spent: Cell::new(false) }),
            _ => unexpected(),
        }
    }

    pub fn is_current(&self, link: &Link) -> bool {
        self.number == link.turn && !self.is_spent.get()
    }

    /// For a write to a cursor group. It is higher than any before.
    pub fn stamp(&self) -> (u64, u64) {
        self.writes.update(|writes| writes + 1);
        (self.number, self.writes.get())
    }
}
