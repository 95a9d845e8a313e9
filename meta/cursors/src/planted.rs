//! Bugs that the simulator switches on, for its own thread, to show that it would catch them.

use std::cell::Cell;

thread_local! {
    /// Cursor writes and dead letters are taken whatever their epoch.
    pub static SKIP_EPOCH_CHECK: Cell<bool> = const { Cell::new(false) };
    /// A delivery that has used up its attempts is settled before its dead letter is written.
    pub static RETIRE_BEFORE_DEAD_LETTER: Cell<bool> = const { Cell::new(false) };
    /// A timeout or a lost consumer counts an attempt against every delivery that was open.
    pub static BLAME_BYSTANDERS: Cell<bool> = const { Cell::new(false) };
    /// A mirror's copy of a cursor settles offsets that have not been mirrored.
    pub static COPY_CURSOR_PAST_END: Cell<bool> = const { Cell::new(false) };
    /// Retention asks only a topic's own subscriptions what they need.
    pub static RETAIN_FOR_NO_WILDCARD: Cell<bool> = const { Cell::new(false) };
    /// Retention does not wait for the replay of a range.
    pub static RETAIN_FOR_NO_REPLAY: Cell<bool> = const { Cell::new(false) };
    /// An ordered cursor goes past a growth without waiting for the others.
    pub static READ_PAST_GROWTH: Cell<bool> = const { Cell::new(false) };
}
