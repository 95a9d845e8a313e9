//! Topics that last, on real processes: the archive, compaction, more partitions and backups.

mod compaction;
mod growth;
mod tiering;
