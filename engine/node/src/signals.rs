//! What signals ask of a node: SIGTERM and SIGINT to stop, and SIGHUP to reload.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::NodeError;

/// The same signal within this time is the same request.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// By this signal.
    Stop(c_int),
    Reload,
}

/// Tells a new request to stop from one that arrives twice. `timeout` signals its child and then its whole group, and
/// a wrapper may pass on the terminal's Ctrl-C.
#[derive(Default)]
pub struct StopRequests {
    last: Option<(c_int, Instant)>,
}

impl StopRequests {
    /// Takes note of `signal`, which has just come.
    pub fn is_new(&mut self, signal: c_int) -> bool {
        let is_new = self.last.is_none_or(|(last, at)| last != signal || at.elapsed() >= REPEAT_WINDOW);
        if is_new {
            self.last = Some((signal, Instant::now()));
        }
        is_new
    }
}

/// Calls `action`, on a thread of its own, for each request from now on.
pub(crate) fn on_signals(action: impl Fn(Request) + Send + 'static) -> Result<(), NodeError> {
    let watch = |mut signals: Signals| {
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            let mut stops = StopRequests::default();
            for signal in signals.forever() {
                if signal == SIGHUP {
                    action(Request::Reload);
                } else if stops.is_new(signal) {
                    action(Request::Stop(signal));
                }
            }
        })
    };
    Signals::new([SIGTERM, SIGINT, SIGHUP]).and_then(watch).map(drop).map_err(NodeError::system("watch for signals"))
}
