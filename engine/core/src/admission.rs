//! The one entrance. Credentials become a [`Context`], and nothing else can make one.

use std::rc::Rc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use weirline_meta::{DEFAULT_TENANT, Topic};
use weirline_record::{EventRef, TenantId, TopicId};

use crate::shard::Shard;
use crate::{Code, Engine, Problem};

/// What a caller presented.
#[derive(Clone, Copy, Default)]
pub struct Credentials<'a> {
    /// The bearer token.
    pub token: Option<&'a str>,
}

/// What a caller wants to do with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Publish,
    Consume,
    Manage,
}

/// An admitted caller.
#[derive(Clone, Debug)]
pub struct Context {
    tenant: TenantId,
    authenticated: bool,
}

impl Context {
    pub(crate) fn tenant(&self) -> TenantId {
        self.tenant
    }

    /// Refuses an event that claims another tenant than the caller's.
    pub(crate) fn check_event(&self, event: EventRef<'_>) -> Result<(), Problem> {
        if self.authenticated && event.attribute("tenantid").is_some() && event.text("tenantid") != Some("default") {
            return Err(Problem::new(Code::Forbidden, "attribute \"tenantid\" names another tenant than the caller's"));
        }
        Ok(())
    }
}

impl Engine {
    pub fn admit(&self, credentials: Credentials<'_>) -> Result<Context, Problem> {
        let Some(admin_token) = &self.shard.settings.admin_token else {
            return Ok(Context { tenant: DEFAULT_TENANT, authenticated: false });
        };
        let token = credentials.token.ok_or_else(|| Problem::new(Code::Unauthenticated, "a bearer token is needed"))?;
        let [given, wanted] = [token, admin_token].map(|token| digest(&SHA256, token.as_bytes()));
        verify_slices_are_equal(given.as_ref(), wanted.as_ref())
            .map_err(|_| Problem::new(Code::Unauthenticated, "the token is not valid"))?;
        Ok(Context { tenant: DEFAULT_TENANT, authenticated: true })
    }

    /// Refuses what an operation on `topic` would refuse first, so that an adapter need not read a body in vain.
    pub async fn authorize(&self, context: &Context, topic: &str, action: Action) -> Result<(), Problem> {
        self.shard.topic_for(context, topic, action).await.map(drop)
    }
}

/// Refuses a name outside `[A-Za-z0-9][A-Za-z0-9._-]{0,199}`. `kind` says what it names.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<(), Problem> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() <= 200 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.bytes().all(allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(200).collect();
    Err(Problem::invalid(format!(
        "{shown:?} is not a valid {kind} name: use 1 to 200 letters, digits, '.', '_' and '-', starting with a letter or digit"
    )))
}

impl Shard {
    /// The caller's topic of this name. A name that this core does not know is looked up again after catching up.
    pub(crate) async fn topic_for(
        self: &Rc<Self>,
        context: &Context,
        name: &str,
        _action: Action,
    ) -> Result<Rc<Topic>, Problem> {
        check_name("topic", name)?;
        self.serving().await?;
        let find = || self.state().topics.named(context.tenant, name).cloned();
        if let Some(topic) = find() {
            return Ok(topic);
        }
        self.catch_up().await?;
        find().ok_or_else(|| Problem::new(Code::NotFound, format!("there is no topic {name:?}")))
    }

    /// The caller's topic of this id, for a producer that has looked its route up.
    pub(crate) fn topic_by_id(&self, context: &Context, id: TopicId, _action: Action) -> Result<Rc<Topic>, Problem> {
        let topic = self.state().topics.get(id).filter(|topic| topic.tenant == context.tenant).cloned();
        // This core may not have heard of the topic yet; a new look-up of the route tells that from a deletion.
        topic.ok_or_else(|| Problem::new(Code::NotLeader, "this node does not know the topic; look its route up again"))
    }
}
