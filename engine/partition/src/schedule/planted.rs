//! Bugs that the simulator switches on, for its own thread, to show that it would catch them.

use std::cell::Cell;

thread_local! {
    /// A scheduler is not told what its predecessors have released.
    pub static FORGET_RELEASES: Cell<bool> = const { Cell::new(false) };
    /// A retry of a publish is answered without its scheduled events being stored.
    pub static TRUST_FIRST_ATTEMPT: Cell<bool> = const { Cell::new(false) };
}
