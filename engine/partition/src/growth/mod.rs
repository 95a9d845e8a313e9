//! A partition's part in the growth of its topic, and what a growth means for the batches after it.
//!
//! `marks` ends the log for the old count. `routing` turns away a batch that was made for it. `elsewhere` lets the dedup
//! window see the ids that other partitions stored before.

mod elsewhere;
mod marks;
mod routing;

pub(crate) use self::elsewhere::{Elsewhere, Questions, register};
pub(crate) use self::marks::{Marks, await_outcome, is_paused, start, wait_out_pause, without_mark};
pub use self::routing::other_home;
pub(crate) use self::routing::{Routed, check, last_end};

/// Deliberate bugs, for proving that the checks find them. All are off by default.
#[cfg(feature = "planted-faults")]
pub mod planted {
    use std::cell::Cell;

    thread_local! {
        /// The dedup window looks only in an event's present partition.
        pub static FORGET_EARLIER_PARTITIONS: Cell<bool> = const { Cell::new(false) };
        /// A leader takes a batch that was made for an earlier count.
        pub static TAKE_MISROUTED_BATCHES: Cell<bool> = const { Cell::new(false) };
    }
}
