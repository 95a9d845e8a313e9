//! A node's own limits on delivery.

use weirline_filter::FilterLimits;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The longest list of filters, as JSON.
    pub filter_bytes: usize,
    /// How deeply a filter may nest.
    pub filter_depth: usize,
    /// How long a consumer counts as live after a pull.
    pub pull_linger_ms: u64,
    /// Each core's memory for events read ahead of its consumers. Past half of it, they are read only as they are asked for.
    pub read_ahead_bytes: usize,
    /// Whether a sink may be at a private, loopback or link-local address.
    pub allow_private_targets: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        let FilterLimits { bytes, depth } = FilterLimits::default();
        Settings {
            filter_bytes: bytes,
            filter_depth: depth,
            pull_linger_ms: 3_000,
            read_ahead_bytes: 128 << 20,
            allow_private_targets: false,
        }
    }
}
