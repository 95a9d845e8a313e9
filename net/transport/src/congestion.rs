//! Cubic, with a window that opens when its connection closes.
//!
//! quinn-proto holds a close back like data while the window is full, and then hears no ack that would make room. The
//! other end would learn of the close only from its idle timeout. A closed connection sends nothing else.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use quinn_proto::RttEstimator;
use quinn_proto::congestion::{Controller, ControllerFactory, Cubic, CubicConfig};

/// Beyond 32 bits, pacing is off too.
const OPEN_WINDOW_BYTES: u64 = 1 << 40;

pub(crate) struct Factory(pub Arc<CubicConfig>);

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(Window { cubic: Cubic::new(self.0.clone(), now, mtu), is_open: Arc::default() })
    }
}

pub(crate) fn open_for_close(connection: &quinn_proto::Connection) {
    if let Ok(window) = connection.congestion_state().clone_box().into_any().downcast::<Window>() {
        window.is_open.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone)]
struct Window {
    cubic: Cubic,
    /// Shared with its clones, which are all that a connection hands out.
    is_open: Arc<AtomicBool>,
}

impl Controller for Window {
    fn window(&self) -> u64 {
        if self.is_open.load(Ordering::Relaxed) { OPEN_WINDOW_BYTES } else { self.cubic.window() }
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
