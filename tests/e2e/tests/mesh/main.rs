//! Links, schedules, contracts and subscriptions over many topics, on real processes.

mod schemas;
mod wildcards;
