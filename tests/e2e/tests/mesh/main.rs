//! Links, schedules, contracts and subscriptions over many topics, on real processes.

mod links;
mod schedules;
mod schemas;
mod wildcards;
