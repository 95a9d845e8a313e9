//! Who may do what with an agent and its tasks.
//!
//! Grants on `a2a.NAME` say who may call an agent (publish), serve it (consume) and register it (manage). Its topics
//! have other names, so that a caller cannot pass for a worker. A task belongs to the principal that made it: to any
//! other caller it is like one that does not exist. Those who serve or register the agent see all.

use weirline_broker::service::check_name;
use weirline_broker::{Action, Broker, Context, Problem, Rule, Scope};
use weirline_control::agents::{Task, WORKERS};

/// The name under which grants on an agent are given.
pub fn grant_name(name: &str) -> String {
    format!("a2a.{name}")
}

/// A grant to consume that is limited to subscriptions makes a worker if it names theirs.
fn scope_of(action: Action) -> Scope<'static> {
    if action == Action::Consume { Scope::Subscription(WORKERS) } else { Scope::Topic }
}

/// The action by which the caller is a worker or the owner of an agent, if they are.
pub(super) fn overseeing(context: &Context, name: &str) -> Option<Action> {
    let is_granted = |&action: &Action| context.may_within(action, &grant_name(name), scope_of(action));
    [Action::Consume, Action::Manage].into_iter().find(is_granted)
}

/// The action by which a caller may read tasks: as a worker or the owner, or else as a client.
pub(super) fn reading(context: &Context, name: &str) -> Action {
    overseeing(context, name).unwrap_or(Action::Publish)
}

/// The caller, as an attribute can hold it. No two principals have the same text.
pub(super) fn principal_of(context: &Context) -> String {
    context.principal().to_string().escape_default().to_string()
}

/// Tells whether the caller may know of a task of the agent `name`.
pub(super) fn sight(context: &Context, name: &str) -> impl Fn(&Task) -> bool + use<> {
    let only = overseeing(context, name).is_none().then(|| principal_of(context));
    move |task| only.as_deref().zip(task.principal.as_deref()).is_none_or(|(caller, maker)| caller == maker)
}

pub(super) fn permit(broker: &Broker, context: &Context, name: &str, action: Action) -> Result<(), Problem> {
    check_name("agent", name)?;
    broker.access().permit(context, Rule::GrantedWithin(action, &grant_name(name), scope_of(action)))?;
    // The node chooses the type and source of what a client says to an agent.
    if action == Action::Publish { broker.access().permit_any_event(context, &grant_name(name)) } else { Ok(()) }
}
