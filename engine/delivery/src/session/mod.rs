//! Runs dispatchers against the logs, the cursor groups and the control group.
//!
//! A [`Session`] is one subscriber on one core: its dispatcher, its consumers there, and its leases. It lives only while
//! it has something to do. Requests change it and wake its task, which starts whatever the dispatcher asks for. Each step
//! looks at the control state first, so nothing goes out in an epoch that this core knows to be over.

mod dead_lettering;
mod growth;
mod home;
mod keeper;
mod layout;
mod leases;

mod memory;
mod opening;
mod reads;
mod registry;
mod replayed;
mod roster;
mod settlements;
mod step;
mod survey;
mod waiters;
mod waitlist;
mod writer;

use std::cell::RefCell;
use std::rc::Rc;

use weirline_core::Problem;
use weirline_cursor_groups::Host;

pub(crate) use self::home::{hashed_core, home_of};
pub(crate) use self::keeper::{drain, start};
pub(crate) use self::registry::Sessions;
use self::registry::Stage;
pub use self::registry::{Observer, Totals};
pub(crate) use self::roster::{AskConsumers, answer_for_consumers, count_consumers};
use self::step::Session;
pub(crate) use self::waiters::Fetch;

type SharedSession = Rc<RefCell<Session>>;

pub(crate) fn answer_queries(host: &Rc<Host>) {
    host.answer::<survey::AskSuspects>();
    host.answer::<growth::AskFloors>();
    host.answer::<keeper::AskExhausted>();
}

fn shutting_down() -> Problem {
    Problem::unavailable("this node is shutting down")
}

fn out_of_touch() -> Problem {
    Problem::unavailable("this node has lost touch with the metadata leader, so its leases have run out")
}
