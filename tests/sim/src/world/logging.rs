//! The nodes' logs, each line headed by the virtual time and the core that wrote it.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use tracing::subscriber::DefaultGuard;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use weirline_record::Address;

/// Holds a filter such as `debug` or `info,weirline_replica=debug`. Without it nothing is logged.
pub const LOG_VARIABLE: &str = "WEIRLINE_SIM_LOG";

thread_local! {
    static SCENE: Cell<(Duration, Option<Address>)> = const { Cell::new((Duration::ZERO, None)) };
}

pub(super) fn set_scene(now: Duration, place: Option<Address>) {
    SCENE.set((now, place));
}

/// The time, and the core that runs or ran last on this thread.
pub struct Scene;

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SCENE.get() {
            (now, Some(Address { node, core })) => write!(f, "{:10.6} {node}.{core}", now.as_secs_f64()),
            (now, None) => write!(f, "{:10.6} sim", now.as_secs_f64()),
        }
    }
}

impl FormatTime for Scene {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        write!(writer, "{self}")
    }
}

/// Logs this thread's events for as long as the guard lives, if [`LOG_VARIABLE`] is set.
pub(super) fn start() -> Option<DefaultGuard> {
    let filter = EnvFilter::new(std::env::var(LOG_VARIABLE).ok()?);
    let format = tracing_subscriber::fmt().with_timer(Scene).with_ansi(false).with_target(false).with_test_writer();
    Some(tracing::subscriber::set_default(format.with_env_filter(filter).finish()))
}
