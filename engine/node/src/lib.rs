//! Settings and wiring of a node.
