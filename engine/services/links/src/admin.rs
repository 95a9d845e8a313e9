//! Making, showing, promoting and deleting links.
//!
//! A link writes to every topic that its pattern matches, and brings sinks that read them. So whoever changes it must be
//! free to do all that. No answer and no refusal repeats the token.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use url::{Host, Url};
use weirline_broker::delivery::is_private_host;
use weirline_broker::service::{check_name, unexpected};
use weirline_broker::{Action, Broker, Code, Context, Problem, Rule};
use weirline_control::links::{Link, LinkCommand, LinkConfig, Phase, Remote};
use weirline_control::{Command, Outcome};

use crate::api::{LinkRequest, LinkState, LinkView, MirrorView, check_pattern};
use crate::mirror::{Site, Standing, halt_of, release};

/// Its subscriptions at the source have longer names.
const NAME_BYTES: usize = 100;
const MOST_SERVERS: usize = 16;
const SERVER_BYTES: usize = 512;
const TOKEN_BYTES: usize = 8 << 10;
const CA_BYTES: usize = 64 << 10;
/// How long a deletion tries to tell the source.
const RELEASE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Admin(Rc<Site>);

impl Admin {
    pub(crate) fn new(site: &Rc<Site>) -> Admin {
        Admin(site.clone())
    }

    /// Creates or changes a link, and says whether it was created. It does not wait for the source.
    pub async fn put(&self, context: &Context, name: &str, request: LinkRequest) -> Result<(LinkView, bool), Problem> {
        let broker = &self.0.broker;
        let old = self.look_up(context, name, true).await?;
        let config = checked_config(context, request, old.as_ref(), broker.control().allows_private_targets())?;
        let patterns = old.iter().map(|old| old.config.topics.as_str()).chain([config.topics.as_str()]);
        permit_change(broker, context, name, patterns)?;
        let details = json!({"server": config.remote.servers.join(","), "topics": config.topics});
        let record = broker.access().audit.record_of(context, "link.updated", name, details);
        let command = Command::Link(LinkCommand::Put { tenant: context.tenant(), name: name.to_owned(), config });
        let entry = command.audited(record).provided(context.precondition());
        let Outcome::Link { created, .. } = broker.control().propose(entry).await? else { return unexpected() };
        let link = broker.control().state().links.named(context.tenant(), name).cloned();
        let link = link.ok_or_else(|| Problem::new(Code::Conflict, "the link was deleted meanwhile"))?;
        Ok((self.view(&link, None), created))
    }

    pub async fn get(&self, context: &Context, name: &str) -> Result<LinkView, Problem> {
        Ok(self.show(&self.find(context, name, false).await?).await)
    }

    /// Those whose topics the caller may see, by name.
    pub async fn list(&self, context: &Context) -> Result<Vec<LinkView>, Problem> {
        let broker = &self.0.broker;
        broker.access().permit(context, Rule::Admitted)?;
        broker.control().try_catch_up().await?;
        let mut links: Vec<Link> =
            broker.control().state().links.all().filter(|it| is_seen(context, it)).cloned().collect();
        links.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(join_all(links.iter().map(|link| self.show(link))).await)
    }

    /// Makes the mirrors this cluster's own. A source that still answers is first given a moment to send what is left.
    /// The answer shows the lag at that moment.
    pub async fn promote(&self, context: &Context, name: &str) -> Result<LinkView, Problem> {
        let (broker, link) = (&self.0.broker, self.find(context, name, true).await?);
        permit_change(broker, context, name, [link.config.topics.as_str()].into_iter())?;
        let halt = halt_of(&broker.control().state(), &link);
        if halt == Some(LinkState::Promoted) {
            return Ok(self.view(&link, None));
        }
        let standing = if halt.is_none() { self.0.flush(link.id).await } else { None };
        let view = LinkView { state: LinkState::Promoted, problem: None, ..self.view(&link, standing) };
        let details = json!({"lag_events": view.lag_events, "lag_seconds": view.lag_seconds});
        let record = broker.access().audit.record_of(context, "link.promoted", name, details);
        broker.control().propose(Command::Link(LinkCommand::Promote(link.id)).audited(record)).await?;
        broker.access().spread().await;
        Ok(view)
    }

    /// Its mirrors stay, and stay read-only. The source is told to keep no more events, if it answers soon.
    pub async fn delete(&self, context: &Context, name: &str) -> Result<(), Problem> {
        let (broker, link) = (&self.0.broker, self.find(context, name, true).await?);
        permit_change(broker, context, name, [link.config.topics.as_str()].into_iter())?;
        let record = broker.access().audit.record_of(context, "link.deleted", name, json!({}));
        let entry = Command::Link(LinkCommand::Delete(link.id)).audited(record).provided(context.precondition());
        broker.control().propose(entry).await?;
        if link.phase == (Phase::Promoted { released: true }) || link.held {
            return Ok(());
        }
        broker.access().spread().await;
        if !matches!(broker.runtime().timeout(RELEASE_LIMIT, release(&self.0, &link)).await, Some(Ok(()))) {
            tracing::warn!(
                link = name,
                "the source of a deleted link did not answer; delete the link's subscriptions there"
            );
        }
        Ok(())
    }

    async fn look_up(&self, context: &Context, name: &str, must_be_current: bool) -> Result<Option<Link>, Problem> {
        let control = self.0.broker.control();
        self.0.broker.access().permit(context, Rule::Admitted)?;
        check_name("link", name)?;
        if name.len() > NAME_BYTES {
            return Err(Problem::invalid(format!("a link's name can have at most {NAME_BYTES} characters")));
        }
        control.serving().await?;
        if must_be_current { control.catch_up().await } else { control.try_catch_up().await }?;
        Ok(control.state().links.named(context.tenant(), name).cloned())
    }

    /// One that the caller may not see gets the answer of one that does not exist.
    async fn find(&self, context: &Context, name: &str, must_be_current: bool) -> Result<Link, Problem> {
        let link = self.look_up(context, name, must_be_current).await?.filter(|link| is_seen(context, link));
        link.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no link {name:?}")))
    }

    async fn show(&self, link: &Link) -> LinkView {
        let is_halted = halt_of(&self.0.broker.control().state(), link).is_some();
        self.view(link, if is_halted { None } else { self.0.standing(link.id).await })
    }

    fn view(&self, link: &Link, standing: Option<Standing>) -> LinkView {
        let (state, now_ms) = (self.0.broker.control().state(), self.0.broker.runtime().wall_ms());
        let standing = standing.unwrap_or_else(|| Standing::unknown(link, now_ms));
        let seconds = |lag_ms: Option<u64>| lag_ms.map(|lag_ms| lag_ms as f64 / 1000.0);
        let own = state.links.mirrors_of(link).filter(|(id, mirror)| *id == mirror.topic);
        let unknown =
            |topic: &String| MirrorView { topic: topic.clone(), lag_events: None, lag_seconds: None, problem: None };
        let names = own.filter_map(|(id, _)| Some(&state.topics.get(id)?.name));
        let mut mirrors = BTreeMap::from_iter(names.map(|name| (name, unknown(name))));
        for topic in &standing.topics {
            let (lag_events, lag_seconds, problem) = (topic.lag_events, seconds(topic.lag_ms), topic.problem.clone());
            mirrors.insert(&topic.name, MirrorView { topic: topic.name.clone(), lag_events, lag_seconds, problem });
        }
        let worst = standing.topics.iter().filter(|it| it.problem.is_some()).min_by_key(|it| !it.is_failing);
        let of_topic = worst.and_then(|it| Some(format!("topic {:?}: {}", it.name, it.problem.as_ref()?)));
        let (now, remote) = (halt_of(&state, link).unwrap_or(standing.state()), &link.config.remote);
        let problem = match (&link.phase, now) {
            (Phase::Diverged { cause, .. }, _) => Some(format!("the histories have diverged: {cause}")),
            (Phase::Promoted { released: false }, _) => {
                Some("the source has yet to be told to keep no more events".into())
            }
            (_, LinkState::Held) => Some("a restore holds it until `weirline restore --resume`".into()),
            (_, LinkState::Suspended) => Some("the token that gave it has been revoked; give the link again".into()),
            (_, LinkState::Running) if mirrors.is_empty() => {
                Some("the source has no topic of its own that matches, and that the token may read".into())
            }
            _ => standing.fault.clone().or(of_topic).or(standing.problem.clone()),
        };
        LinkView {
            name: link.name.clone(),
            server: remote.servers.join(","),
            ca: remote.ca.clone(),
            tenant: remote.tenant.clone(),
            topics: link.config.topics.clone(),
            has_token: remote.token.is_some(),
            state: now,
            problem,
            lag_events: standing.lag_events(),
            lag_seconds: seconds(standing.lag_ms).filter(|_| now != LinkState::Promoted),
            mirrors: mirrors.into_values().collect(),
        }
    }
}

/// A pattern is judged as if it were a name. Only a `*` of a grant matches one of its own, so that covers all it matches.
fn is_seen(context: &Context, link: &Link) -> bool {
    link.tenant == context.tenant() && context.may(Action::Describe, &link.config.topics)
}

/// The mirrors count too: they may be left from a wider pattern, or from an earlier link of this name.
fn permit_change<'a>(
    broker: &Broker,
    context: &Context,
    link: &str,
    patterns: impl Iterator<Item = &'a str>,
) -> Result<(), Problem> {
    let mut names: Vec<String> = patterns.map(str::to_owned).collect();
    {
        let state = broker.control().state();
        let is_own = |id| state.links.mirror(id).is_some_and(|mirror| mirror.link == link);
        names.extend(state.topics.of_tenant(context.tenant()).filter(|it| is_own(it.id)).map(|it| it.name.clone()));
    }
    for name in &names {
        for action in [Action::Manage, Action::Publish, Action::Consume] {
            broker.access().permit(context, Rule::Granted(action, name))?;
        }
        broker.access().permit_any_event(context, name)?;
    }
    Ok(())
}

fn checked_config(
    context: &Context,
    request: LinkRequest,
    old: Option<&Link>,
    allow_private: bool,
) -> Result<LinkConfig, Problem> {
    let before = old.map(|old| old.config.remote.clone()).unwrap_or_default();
    let servers = match request.server {
        Some(text) => checked_servers(&text, allow_private)?,
        None if old.is_some() => before.servers.clone(),
        None => return Err(Problem::invalid("a link needs server, the URL of a node of the source")),
    };
    let topics = request.topics.or(old.map(|old| old.config.topics.clone()));
    let topics = topics.ok_or_else(|| Problem::invalid("a link needs topics, such as \"orders.*\" or \"*\""))?;
    check_pattern(&topics)?;
    let (ca, tenant) = (request.ca.unwrap_or(before.ca.clone()), request.tenant.unwrap_or(before.tenant.clone()));
    let is_same_party = servers.iter().all(|server| before.servers.contains(server)) && tenant == before.tenant;
    if request.token.is_none() && before.token.is_some() && !is_same_party {
        return Err(Problem::invalid(
            "the link's token is not sent to another server or tenant; give token again, or null",
        ));
    }
    let token = request.token.unwrap_or(before.token).filter(|token| !token.is_empty());
    if token.as_ref().is_some_and(|it| it.len() > TOKEN_BYTES || !it.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Problem::invalid(format!("token must be up to {TOKEN_BYTES} printable characters, with no space")));
    }
    let ca = ca.filter(|ca| !ca.is_empty());
    if ca
        .as_ref()
        .is_some_and(|it| it.len() > CA_BYTES || !it.contains("BEGIN CERTIFICATE") || it.contains("PRIVATE KEY"))
    {
        let detail =
            format!("ca must be the text of certificates in PEM, without a key, and of up to {CA_BYTES} bytes");
        return Err(Problem::invalid(detail));
    }
    tenant.iter().try_for_each(|tenant| check_name("tenant", tenant))?;
    let remote = Remote { servers, token, ca, tenant };
    Ok(LinkConfig { remote, topics, owner: context.token(), by_operator: context.is_operator() })
}

/// The origins that a link's `server` stands for. A host's name is judged again by each address that is dialled.
pub fn checked_servers(text: &str, allow_private: bool) -> Result<Vec<String>, Problem> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Problem::invalid(format!("server must be the URL of a node, such as https://east.example.com:7400: {cause}"))
    };
    if text.split(',').count() > MOST_SERVERS {
        return Err(invalid(&format_args!("it names more than {MOST_SERVERS}")));
    }
    let origin = |server: &str| {
        let parse = |text: &str| Url::parse(text).map_err(|error| invalid(&error));
        let url = match server.trim() {
            server if server.len() > SERVER_BYTES => return Err(invalid(&"it is too long")),
            server if server.contains("://") => parse(server)?,
            // Off loopback a node has TLS, and the token must not go out in plain text to learn that.
            bare => match parse(&format!("https://{bare}"))? {
                url if is_loopback(&url) => parse(&format!("http://{bare}"))?,
                url => url,
            },
        };
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid(&"its scheme is neither http nor https"));
        }
        if !url.username().is_empty() || url.password().is_some() || url.path() != "/" || url.query().is_some() {
            return Err(invalid(&"it has more than a host and a port"));
        }
        if is_private_host(&url) && !allow_private {
            let detail =
                "server is a private, loopback or link-local address, and webhooks.allow_private_targets is off";
            return Err(Problem::invalid(detail));
        }
        Ok(url.origin().ascii_serialization())
    };
    text.split(',').map(origin).collect()
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_kept_as_origins_and_get_tls_unless_they_are_on_loopback() {
        let servers = checked_servers("east.example.com:7400, 127.0.0.1:7400,HTTP://B.example.com/", true).unwrap();
        assert_eq!(servers, ["https://east.example.com:7400", "http://127.0.0.1:7400", "http://b.example.com"]);
    }

    #[test]
    fn private_server_is_refused_however_it_is_spelt() {
        for server in ["http://127.1:1", "2130706433", "[::ffff:7f00:1]:1", "https://example.com,10.0.0.1", "localhost"]
        {
            assert!(checked_servers(server, false).unwrap_err().detail.contains("allow_private_targets"), "{server}");
            checked_servers(server, true).unwrap();
        }
    }

    #[test]
    fn refusal_of_a_server_repeats_no_credential() {
        for server in ["https://me:hush@example.com", "https://example.com/hush", "ftp://hush", "https://a?hush", ""] {
            let detail = checked_servers(server, true).unwrap_err().detail;
            assert!(detail.starts_with("server must be") && !detail.contains("hush"), "{server}: {detail}");
        }
    }
}
