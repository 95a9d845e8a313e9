//! The bounds on a request's numbers, which its checks and its schema share.

use weirline_core::Problem;

/// The longest ack timeout, backoff or delay: 30 days.
pub(crate) const LONGEST_WAIT_MS: u64 = 30 * 24 * 60 * 60 * 1_000;
pub(crate) const MOST_ATTEMPTS: u64 = 1_000_000_000;
pub(crate) const BACKOFF_STEPS: usize = 100;
pub(crate) const SETTLE_RANGES: usize = 100_000;

pub(crate) fn within(field: &str, value: Option<u64>, least: u64, most: u64) -> Result<(), Problem> {
    match value {
        Some(value) if value < least => Err(Problem::invalid(format!("{field} must be at least {least}"))),
        Some(value) if value > most => Err(Problem::invalid(format!("{field} must be at most {most}"))),
        _ => Ok(()),
    }
}
