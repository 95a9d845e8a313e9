//! The handlers, one file for each resource. A handler reads the request, calls the engine once and writes its answer.

pub(crate) mod agents;
pub(crate) mod backup;
pub(crate) mod browse;
pub(crate) mod cluster;
pub(crate) mod console;
pub(crate) mod dead_letters;
pub(crate) mod deliveries;
pub(crate) mod keys;
pub(crate) mod links;
pub(crate) mod node;
pub(crate) mod observe;
pub(crate) mod overview;
pub(crate) mod publish;
pub(crate) mod replays;
pub(crate) mod requests;
pub(crate) mod scheduled;
pub(crate) mod schemas;
pub(crate) mod stream;
pub(crate) mod subscribers;
pub(crate) mod subscriptions;
pub(crate) mod tenants;
pub(crate) mod topics;

type Outcome = Result<crate::answer::Answer, crate::fault::Fault>;
