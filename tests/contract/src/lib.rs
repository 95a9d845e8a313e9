//! The storage contract: what the engine promises on any back end, as cases that run unchanged on each.
//!
//! A back end is a [`Disk`] and the [`Runtime`] that it works on. [`weirline_store::conformance`] checks the disk's own
//! operations; the cases here run the production engine over it. [`cases!`] makes a test of each.

pub mod cases;
mod node;
mod plug;
mod samples;

use std::path::PathBuf;
use std::rc::Rc;

use weirline_runtime::Runtime;
use weirline_store::Disk;

/// A back end under test.
pub struct BackEnd {
    pub runtime: Rc<dyn Runtime>,
    /// An empty directory.
    pub directory: PathBuf,
    /// Gives the disk of a new boot, after losing whatever a loss of power may lose.
    pub boot: Box<dyn Fn() -> Rc<dyn Disk>>,
}

/// Declares one test for each case. `$run` takes a case, and runs it to its end on a fresh [`BackEnd`].
#[macro_export]
macro_rules! cases {
    ($run:path) => {
        $crate::cases!(
            $run: events_come_back_as_they_went_in,
            events_and_cursors_survive_a_crash_and_a_stop,
            seek_moves_a_cursor_and_voids_open_deliveries,
            keys_keep_their_partition_and_their_order,
            failed_event_is_retried_then_buried_and_can_be_replayed,
            outage_confirms_nothing_and_heals_by_itself,
            setting_that_cannot_be_honoured_is_refused_by_name
        );
    };
    ($run:path: $($case:ident),*) => {$(
        #[test]
        fn $case() {
            $run($crate::cases::$case);
        }
    )*};
}
