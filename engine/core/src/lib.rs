//! Admission, shards and the dispatcher.
