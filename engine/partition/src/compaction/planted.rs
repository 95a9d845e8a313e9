//! Bugs that the simulator switches on, for its own thread, to show that it would catch them.

use std::cell::Cell;

thread_local! {
    /// A pass goes on past the events that cursors need.
    pub static COMPACT_UNSETTLED: Cell<bool> = const { Cell::new(false) };
    /// A deletion is dropped without asking whether another partition has an earlier value.
    pub static DROP_DELETIONS_UNASKED: Cell<bool> = const { Cell::new(false) };
    /// A run is listed while only the leader has it.
    pub static LIST_BEFORE_COPYING: Cell<bool> = const { Cell::new(false) };
    /// A move ends without waiting for the new replicas to have the runs.
    pub static SETTLE_WITHOUT_RUNS: Cell<bool> = const { Cell::new(false) };
}
