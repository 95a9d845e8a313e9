//! Topics that last, on real processes: the archive, compaction, more partitions and backups.

mod compaction;
mod growth;
mod tiering;

/// A node that stalls on a busy machine then keeps its leases, so nothing is delivered twice.
const LONG_LEASES: &str = "[timing]\nlease_ms = 6000\nexpiry_ms = 6500";
