//! Bugs that a test can switch on, to see that it would notice them.

use std::cell::Cell;

thread_local! {
    /// An earlier backup's chunks are used without a look at the log.
    pub static TRUST_EARLIER_CHUNKS: Cell<bool> = const { Cell::new(false) };
    /// A command goes on after another has taken its place over.
    pub static SKIP_LOCK_CHECK: Cell<bool> = const { Cell::new(false) };
}
