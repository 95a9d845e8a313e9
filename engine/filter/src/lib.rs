//! Subscription filters and CloudEvents SQL.
