//! Deliberate bugs, for proving that a checker finds them. All are off by default.

use std::cell::Cell;

thread_local! {
    /// Each journal write says that the segments have everything before it.
    pub static FORGET_JOURNALED_COMMITS: Cell<bool> = const { Cell::new(false) };
}
