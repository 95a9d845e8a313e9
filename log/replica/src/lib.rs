//! Raft groups kept in the segmented log.
