//! What an admitted caller may do. A name is checked against the grants before it is looked up, so a refusal never
//! tells whether the thing exists.

use weirline_control::{Grant, Permission, Topic};
use weirline_core::{Code, Problem};
use weirline_record::Attributes;

use crate::{AUDIT_TOPIC, Action, Audit, Context, Principal, Scope};

/// How much of a caller's text a refusal repeats.
const SHOWN_CHARACTERS: usize = 200;
const MOST_GRANTS: usize = 64;
const MOST_PREFIXES: usize = 32;
pub(crate) const TEXT_BYTES: usize = 200;
const PATTERN: &str = "1 to 200 letters, digits, '.', '_' and '-', with '*' for any run of them";

/// What an operation asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    /// A credential that still stands.
    Admitted,
    /// This action on the tenant's topic of this name.
    Granted(Action, &'a str),
    /// This action on a part of that topic.
    GrantedWithin(Action, &'a str, Scope<'a>),
    /// This action on the consumer group, or the subscription, of this name in some topic.
    InGroup(Action, &'a str),
    /// This action on the subscription of this name, in every topic that its pattern can ever match.
    Covering { action: Action, pattern: &'a str, subscription: &'a str },
    /// The right to read the nodes' metrics.
    Monitor,
    /// The admin token.
    Operator,
}

impl Rule<'_> {
    /// Says why the caller does not meet the rule, if they do not.
    pub(crate) fn objection(self, context: &Context) -> Option<String> {
        Some(match self {
            Rule::Granted(action, topic) if !context.may(action, topic) => lack(context, action, topic, Scope::Topic),
            Rule::GrantedWithin(action, topic, scope) if !context.may_within(action, topic, scope) => {
                lack(context, action, topic, scope)
            }
            Rule::InGroup(action, group) if !context.may_in_group(action, group) => {
                format!(
                    "this needs {} for the group or subscription {:?}, which the caller lacks",
                    action.needs(),
                    shown(group)
                )
            }
            // Only a `*` of a grant fits a `*` of the pattern, so that grant names whatever the pattern matches.
            Rule::Covering { action, pattern, subscription }
                if !context.may_within(action, pattern, Scope::Subscription(subscription)) =>
            {
                format!(
                    "this needs {} on all the topics of the subscription {:?}, which the caller lacks",
                    action.needs(),
                    shown(subscription)
                )
            }
            Rule::Monitor if !context.is_monitor() => "this needs the admin token, or one made to monitor".to_owned(),
            Rule::Operator if !context.is_operator() => "this needs the admin token".to_owned(),
            _ => return None,
        })
    }
}

/// Records a refusal for want of a right, and gives it back.
pub(crate) fn forbid(audit: &Audit, context: &Context, detail: String) -> Problem {
    audit.deny(Some(&context.caller), context.origin, Problem::new(Code::Forbidden, detail))
}

pub(crate) fn shown(text: &str) -> String {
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

fn is_pattern(text: &str) -> bool {
    (1..=TEXT_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte))
}

/// Refuses a pattern that no topic's name could match.
pub fn check_pattern(field: &str, pattern: &str) -> Result<(), Problem> {
    if is_pattern(pattern) && !pattern.starts_with(['.', '_', '-']) {
        return Ok(());
    }
    Err(Problem::invalid(format!("{field} must be {PATTERN}, and start with a letter, a digit or '*'")))
}

/// Refuses grants that are too large, or that could not mean what they say.
pub(crate) fn check_grants(grants: &[Grant]) -> Result<(), String> {
    if grants.len() > MOST_GRANTS {
        return Err(format!("there can be at most {MOST_GRANTS} grants"));
    }
    let is_short = |text: &String| (1..=TEXT_BYTES).contains(&text.len());
    let fits = |prefixes: &Vec<String>| (1..=MOST_PREFIXES).contains(&prefixes.len()) && prefixes.iter().all(is_short);
    for (index, grant) in grants.iter().enumerate() {
        let fault = if !is_pattern(&grant.topics) {
            format!("topics must be {PATTERN}")
        } else if !grant.subscriptions.as_deref().is_none_or(is_pattern) {
            format!("subscriptions must be {PATTERN}")
        } else if !(1..=5).contains(&grant.actions.len()) {
            "actions must name one to five of publish, consume, subscribe, manage and mirror".to_owned()
        } else if grant.subscriptions.is_some() && grant.actions.iter().all(|&action| action == Permission::Publish) {
            "subscriptions limits consume, subscribe and manage, none of which this grant gives".to_owned()
        } else if !grant.type_prefixes.iter().chain(&grant.source_prefixes).all(fits) {
            format!("a list of prefixes must have 1 to {MOST_PREFIXES}, each of 1 to {TEXT_BYTES} bytes")
        } else if grant.limits_events() && !grant.actions.contains(&Permission::Publish) {
            "prefixes limit only publishing, which this grant does not give".to_owned()
        } else if grant.topics == AUDIT_TOPIC && grant.actions.contains(&Permission::Publish) {
            "only the nodes write to the audit trail".to_owned()
        } else {
            continue;
        };
        return Err(format!("grants[{index}]: {fault}"));
    }
    Ok(())
}

/// What one caller may say in the events of one topic.
pub struct EventCheck<'a> {
    audit: &'a Audit,
    context: &'a Context,
    /// One of these must admit each event. Empty if a grant admits every event.
    limits: Vec<&'a Grant>,
}

impl<'a> EventCheck<'a> {
    /// For a caller who may publish to `topic`.
    pub(crate) fn new(audit: &'a Audit, context: &'a Context, topic: &'a Topic) -> EventCheck<'a> {
        let grants = || context.grants_for(Action::Publish, &topic.name);
        let limits = if grants().all(Grant::limits_events) { grants().collect() } else { Vec::new() };
        EventCheck { audit, context, limits }
    }

    #[inline]
    pub fn check(&self, event: Attributes<'_>) -> Result<(), Problem> {
        let EventCheck { audit, context, limits } = self;
        if matches!(context.principal(), Principal::Anonymous) {
            return Ok(());
        }
        if event.text("tenantid").is_some_and(|claimed| claimed != context.tenant_name()) {
            return Err(forbid(audit, context, "attribute \"tenantid\" names another tenant than the caller's".into()));
        }
        if !limits.is_empty() && !limits.iter().any(|grant| grant.admits_event(event.event_type(), event.source())) {
            let (event_type, source) = (shown(event.event_type()), shown(event.source()));
            let detail = format!("no publish grant of the caller covers type {event_type:?} from source {source:?}");
            return Err(forbid(audit, context, detail));
        }
        Ok(())
    }
}
