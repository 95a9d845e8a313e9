//! What an admitted caller may do. A name is checked against the grants before it is looked up, so a refusal never
//! tells whether the thing exists.

use std::rc::Rc;

use weirline_control::{Grant, SYSTEM_TENANT, Topic};
use weirline_record::{EventRef, TopicId};

use super::{AUDIT_TOPIC, Action, Context, Principal, Scope};
use crate::shard::Shard;
use crate::{Code, Engine, Problem};

/// How much of a caller's text a refusal repeats.
const SHOWN_CHARACTERS: usize = 200;

/// What an operation asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    /// A credential that still stands.
    Admitted,
    /// This action on the tenant's topic of this name.
    Granted(Action, &'a str),
    /// This action on a part of that topic.
    GrantedWithin(Action, &'a str, Scope<'a>),
    /// The right to read the nodes' metrics.
    Monitor,
    /// The admin token.
    Operator,
}

fn shown(text: &str) -> String {
    text.chars().take(SHOWN_CHARACTERS).collect()
}

/// Says which grant a caller lacks.
fn lack(context: &Context, action: Action, topic: &str, scope: Scope<'_>) -> String {
    if (action, topic) == (Action::Publish, AUDIT_TOPIC) {
        return "only the nodes write to the audit trail".to_owned();
    }
    let part = match scope {
        _ if !context.may_within(action, topic, Scope::AnySubscription) => String::new(),
        Scope::Subscription(name) => format!(" for the subscription {:?}", shown(name)),
        Scope::Topic | Scope::AnySubscription => " without a limit to subscriptions".to_owned(),
    };
    format!("this needs {} on {:?}{part}, which the caller lacks", action.needs(), shown(topic))
}

/// Refuses a name outside `[A-Za-z0-9][A-Za-z0-9._-]{0,199}`. `kind` says what it names.
pub fn check_name(kind: &str, name: &str) -> Result<(), Problem> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() <= 200 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.bytes().all(allowed) {
        return Ok(());
    }
    Err(Problem::invalid(format!(
        "{:?} is not a valid {kind} name: use 1 to 200 letters, digits, '.', '_' and '-', starting with a letter or digit",
        shown(name)
    )))
}

/// What one caller may say in the events of one topic.
pub(crate) struct EventCheck<'a> {
    shard: &'a Shard,
    context: &'a Context,
    /// One of these must admit each event. Empty if a grant admits every event.
    limits: Vec<&'a Grant>,
}

impl<'a> EventCheck<'a> {
    /// For a caller who may publish to `topic`.
    pub(crate) fn new(shard: &'a Shard, context: &'a Context, topic: &'a Topic) -> EventCheck<'a> {
        let grants = || context.grants_for(Action::Publish, &topic.name);
        let limits = if grants().all(Grant::limits_events) { grants().collect() } else { Vec::new() };
        EventCheck { shard, context, limits }
    }

    #[inline]
    pub(crate) fn check(&self, event: EventRef<'_>) -> Result<(), Problem> {
        let EventCheck { shard, context, limits } = self;
        if matches!(context.principal(), Principal::Anonymous) {
            return Ok(());
        }
        if event.text("tenantid").is_some_and(|claimed| claimed != context.tenant_name()) {
            return Err(shard.forbid(context, "attribute \"tenantid\" names another tenant than the caller's".into()));
        }
        if !limits.is_empty() && !limits.iter().any(|grant| grant.admits_event(event.event_type(), event.source())) {
            let (event_type, source) = (shown(event.event_type()), shown(event.source()));
            let detail = format!("no publish grant of the caller covers type {event_type:?} from source {source:?}");
            return Err(shard.forbid(context, detail));
        }
        Ok(())
    }
}

impl Engine {
    /// Refuses a caller who does not meet `rule`. Each operation checks its own; an adapter calls this to refuse early.
    pub fn permit(&self, context: &Context, rule: Rule<'_>) -> Result<(), Problem> {
        self.shard.permit(context, rule)
    }

    /// Refuses what an operation on `topic` would refuse first, so that an adapter need not read a body in vain.
    pub async fn authorize(&self, context: &Context, topic: &str, action: Action) -> Result<(), Problem> {
        self.shard.topic_for(context, topic, action).await?;
        if action == Action::Publish { self.shard.check_quotas_slowly(context).await } else { Ok(()) }
    }
}

impl Shard {
    pub(crate) fn permit(&self, context: &Context, rule: Rule<'_>) -> Result<(), Problem> {
        self.standing(&context.caller).map_err(|problem| self.deny(Some(&context.caller), context.origin, problem))?;
        self.check_current(&context.caller)?;
        let detail = match rule {
            Rule::Granted(action, topic) if !context.may(action, topic) => lack(context, action, topic, Scope::Topic),
            Rule::GrantedWithin(action, topic, scope) if !context.may_within(action, topic, scope) => {
                lack(context, action, topic, scope)
            }
            Rule::Monitor if !context.is_monitor() => "this needs the admin token, or one made to monitor".to_owned(),
            Rule::Operator if !context.is_operator() => "this needs the admin token".to_owned(),
            _ => return Ok(()),
        };
        Err(self.forbid(context, detail))
    }

    /// Refuses a caller whose publish grants on `topic` are all limited to some types or sources.
    pub(crate) fn permit_any_event(&self, context: &Context, topic: &str) -> Result<(), Problem> {
        if context.may_publish_any_event(topic) {
            return Ok(());
        }
        Err(self.forbid(context, format!("this needs a publish grant on {:?} without prefixes", shown(topic))))
    }

    pub(super) fn forbid(&self, context: &Context, detail: String) -> Problem {
        self.deny(Some(&context.caller), context.origin, Problem::new(Code::Forbidden, detail))
    }

    /// Refuses to change or delete the audit trail, whoever asks.
    pub(crate) fn check_unprotected(&self, context: &Context, topic: &str) -> Result<(), Problem> {
        if topic == AUDIT_TOPIC {
            return Err(self.forbid(context, "the audit trail is protected; the [audit] settings govern it".into()));
        }
        Ok(())
    }

    /// The caller's topic of this name. A name that this core does not know is looked up again after catching up.
    pub(crate) async fn topic_for(
        self: &Rc<Self>,
        context: &Context,
        name: &str,
        action: Action,
    ) -> Result<Rc<Topic>, Problem> {
        self.topic_within(context, name, action, Scope::Topic).await
    }

    /// As [`Shard::topic_for`], for an action on a part of the topic.
    pub(crate) async fn topic_within(
        self: &Rc<Self>,
        context: &Context,
        name: &str,
        action: Action,
        scope: Scope<'_>,
    ) -> Result<Rc<Topic>, Problem> {
        let owner = match name {
            AUDIT_TOPIC => SYSTEM_TENANT,
            _ => check_name("topic", name).map(|()| context.tenant())?,
        };
        self.permit(context, Rule::GrantedWithin(action, name, scope))?;
        self.serving().await?;
        let find = || self.state().topics.named(owner, name).cloned();
        if let Some(topic) = find() {
            return Ok(topic);
        }
        self.catch_up().await?;
        find().ok_or_else(|| Problem::new(Code::NotFound, format!("there is no topic {name:?}")))
    }

    /// The caller's topic of this id, for a producer that has looked its route up. Ids can be guessed, so another
    /// tenant's gets the answer of one that does not exist, and no refusal gives the name.
    pub(crate) fn topic_by_id(&self, context: &Context, id: TopicId, action: Action) -> Result<Rc<Topic>, Problem> {
        self.permit(context, Rule::Admitted)?;
        match self.state().topics.get(id).filter(|topic| topic.tenant == context.tenant()) {
            Some(topic) if context.may(action, &topic.name) => Ok(topic.clone()),
            Some(_) => Err(self.forbid(context, format!("this needs {} on topic {id}", action.needs()))),
            // This core may not have heard of the topic yet; a new look-up of the route tells that from a deletion.
            None => Err(Problem::new(Code::NotLeader, "this node does not know the topic; look its route up again")),
        }
    }
}
