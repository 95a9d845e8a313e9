//! The replicated state of a cluster.
