//! A partition's side of scheduled events. They wait in a hidden log beside it, its *schedule log*.
//!
//! `split` takes them out of a publish and stores them there. A scheduler, which is a service, reads that log through a
//! [`ScheduleLog`] and sends them back through `release`. Each released batch says in its header how far the release has
//! come, so an event enters its partition and stops being pending in one write.

mod log;
mod marks;
#[cfg(feature = "planted-faults")]
pub mod planted;
mod record;
mod release;
mod split;
mod store;

use std::rc::Rc;

pub use self::log::ScheduleLog;
pub(crate) use self::log::log_start;
pub(crate) use self::marks::Marks;
pub use self::marks::{Released, Step, needed_by_checkpoint};
pub use self::record::{Cancellation, Item, Key, Record};
pub use self::release::Claim;
pub(crate) use self::release::{Holders, admit};
pub(crate) use self::split::{Answer, Outbox, append_apart, may_wait, remembered_producers};
pub(crate) use self::store::Unread;
use crate::Appender;

pub(crate) fn register(appender: &Rc<Appender>) {
    release::register(appender);
    store::register(appender);
}
