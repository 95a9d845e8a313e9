//! A link's rounds: each asks the source for its topics, checks that they are the ones that were mirrored so far, and
//! brings each up to date.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::service::{GroupId, Retry};
use weirline_broker::{AUDIT_TOPIC, Broker, Code, Problem};
use weirline_control::links::{HOLD_PREFIX, History, Link, LinkCommand, Mirror, Over, Phase, Step};
use weirline_control::{Command, Grant, Topic};
use weirline_groups::Copies;
use weirline_record::{Offset, PartitionId, TopicId};

use super::commits::Commits;
use super::connection::out_of_place;
use super::pool::Pool;
use super::progress::{Progress, Standing, TopicStanding};
use super::settings::follow_wildcards;
use super::site::{Site, shown};
use super::tail::{diverge, position};
use super::topic::Follower;
use super::turn::{Round, Turn};
use crate::protocol::{Answer, Ask, Catalog, Listed, Many, SurveyAsk, digest};

/// A round rests as long as it has worked, within these.
const SHORTEST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(5);
const HURRIED_REST: Duration = Duration::from_millis(20);
/// How much later than its usual time a round may end before the lag is taken to grow.
const GRACE: Duration = Duration::from_secs(2);
/// The control state hears this often how far the link is.
const NOTED_EVERY_MS: u64 = 60_000;
const LONGEST_RELEASE_PAUSE: Duration = Duration::from_secs(30);
const TOPICS_AT_ONCE: usize = 32;

/// The name of a link's subscriptions at its source. A link that is made again has the same.
fn hold_name(broker: &Broker, link: &Link) -> String {
    format!("{HOLD_PREFIX}{}.{:08x}", link.name, digest(&(broker.directory().cluster_id(), link.tenant)) as u32)
}

/// Tells the source to keep no more events for `link`.
pub(crate) async fn release(site: &Site, link: &Link) -> Result<(), Problem> {
    let dialer = site.dialer.borrow().clone().ok_or_else(|| Problem::unavailable("the node is still starting"))?;
    let pool = Pool::new(&site.broker, &dialer, &site.memory, link);
    let ask = Ask::Catalog { hold: hold_name(&site.broker, link), topics: None };
    let answer = async { pool.connection(None).await?.call(&ask).await }.await;
    answer.map(drop).map_err(|problem| Problem::new(problem.code, shown(&link.config.remote, &problem.detail)))
}

pub(super) async fn run(site: Rc<Site>, link: Link, pool: Rc<Pool>, progress: Rc<Progress>) {
    let (broker, runtime) = (&site.broker, site.broker.runtime());
    if let Phase::Promoted { .. } = link.phase {
        let mut pause = SHORTEST_REST;
        let done = || broker.control().propose_with(Command::Link(LinkCommand::Release(link.id)), Retry::Always);
        while release(&site, &link).await.is_err() || done().await.is_err() {
            runtime.sleep(pause).await;
            pause = LONGEST_RELEASE_PAUSE.min(pause * 2);
        }
        return;
    }
    let (groups, followers, commits) = (&site.groups, BTreeMap::new(), Commits::default());
    let mut runner = Runner { broker, groups, pool: &pool, progress: &progress, turn: None, followers, commits };
    loop {
        let (began, began_ms) = (runtime.now(), runtime.wall_ms());
        let Some(link) = broker.control().state().links.get(link.id).cloned() else { return };
        progress.begin_round();
        let outcome = runner.round(link.clone()).await;
        let took = runtime.now() - began;
        let mut rest = took.clamp(SHORTEST_REST, LONGEST_REST);
        match outcome {
            Ok((standing, is_whole)) => {
                progress.end_round(standing, is_whole, began_ms, runtime.now() + rest + took + GRACE)
            }
            Err(problem) => {
                let cause = shown(pool.remote(), &problem.detail);
                if progress.fail_round(cause.clone()) {
                    tracing::warn!(link = link.name, ?cause, "a link cannot copy, and keeps trying");
                }
                rest = 2 * SHORTEST_REST;
            }
        }
        runtime.sleep(HURRIED_REST).await;
        runtime.timeout(rest, progress.hurried()).await;
    }
}

struct Runner<'a> {
    broker: &'a Broker,
    groups: &'a Copies,
    pool: &'a Pool,
    progress: &'a Progress,
    turn: Option<Turn>,
    /// By the source's ids.
    followers: BTreeMap<(History, TopicId), Follower>,
    commits: Commits,
}

impl Runner<'_> {
    /// Says how the link stands, and whether every cursor was copied whole.
    async fn round(&mut self, link: Link) -> Result<(Standing, bool), Problem> {
        let (broker, hold) = (self.broker, hold_name(self.broker, &link));
        let source = self.pool.connection(None).await?;
        let ask = Ask::Catalog { hold: hold.clone(), topics: Some(link.config.topics.clone()) };
        let Answer::Catalog(Catalog { history, mut topics, mut wildcards, too_wide, homes }) =
            source.call(&ask).await?
        else {
            return out_of_place();
        };
        let pattern = Grant::on(&link.config.topics, Vec::new());
        topics.retain(|listed| pattern.names(&listed.name) && listed.name != AUDIT_TOPIC);
        wildcards.retain(|many| pattern.names(&many.pattern));
        let turn = match self.turn.take().filter(|turn| turn.is_current(&link)) {
            Some(turn) => turn,
            None => {
                (self.followers, self.commits) = Default::default();
                Turn::claim(broker, &link).await?
            }
        };
        let round = Round { broker, link: &link, turn: self.turn.insert(turn), source, history, hold, wildcards };
        check_histories(&round, &topics).await?;
        let many = follow_wildcards(&round).await;

        let mut before = std::mem::take(&mut self.followers);
        let work: Vec<_> = topics.iter().map(|it| (it, before.remove(&(history, it.id)).unwrap_or_default())).collect();
        let round = &round;
        let follow = async |(listed, mut follower): (&Listed, Follower)| {
            let outcome = Box::pin(follower.follow(round, listed)).await;
            (listed.id, follower, outcome)
        };
        let outcomes: Vec<_> = stream::iter(work).map(follow).buffered(TOPICS_AT_ONCE).collect().await;
        let (mut standings, mut starts, mut is_whole) = (Vec::new(), letter_starts(round), true);
        for (id, follower, outcome) in outcomes {
            self.followers.insert((history, id), follower);
            starts.extend(outcome.starts);
            is_whole &= outcome.is_whole;
            let problem = outcome.standing.problem.as_deref().map(|problem| shown(&link.config.remote, problem));
            standings.push(TopicStanding { problem, ..outcome.standing });
        }
        let reaches = self.followers.iter().filter_map(|(&(_, source), follower)| Some((source, follower.reach()?)));
        let commits = self.commits.follow((round, self.groups), &homes, &reaches.collect()).await;
        if round.source.is_broken() {
            let cause = standings.into_iter().filter(|it| it.is_failing).find_map(|it| it.problem);
            return Err(Problem::unavailable(cause.unwrap_or_else(|| "the connection to the source was lost".into())));
        }
        let listed = BTreeMap::from_iter(topics.iter().map(|listed| (listed.name.as_str(), listed.id)));
        for (topic, _) in mirrors(round).into_iter().filter(|(topic, _)| !listed.contains_key(topic.name.as_str())) {
            let problem = match pattern.names(&topic.name) {
                true => "the source has deleted it, or no longer lets the link's token read it; it stays here as it is",
                false => "it no longer matches the link's topics; it stays here as it is",
            };
            standings.push(TopicStanding {
                name: topic.name.clone(),
                problem: Some(problem.into()),
                ..Default::default()
            });
        }

        if !starts.is_empty() {
            round.step(Step::Starts(starts), None).await?;
        }
        let is_due = |time_ms: &u64| link.synced_ms.is_none_or(|noted_ms| time_ms.abs_diff(noted_ms) >= NOTED_EVERY_MS);
        if let Some(time_ms) = self.progress.synced_ms().filter(is_due) {
            round.step(Step::Synced { time_ms }, None).await?;
        }
        is_whole &= matches!(commits, Ok(true));
        let fault = commits.err().map(|problem| problem.detail).or(many.problem.clone().filter(|_| many.is_failing));
        let unfollowed = format!(
            "{too_wide} of the source's subscriptions over many topics do not follow: their patterns are wider than \
             the link's topics, or than its token's grants"
        );
        let [fault, problem] = [fault, many.problem.or((too_wide > 0).then_some(unfollowed))]
            .map(|text| text.map(|text| shown(&link.config.remote, &text)));
        Ok((Standing { has_connected: true, fault, problem, lag_ms: None, topics: standings }, is_whole))
    }
}

/// Of the dead-letter logs of the subscriptions over many topics, where they have moved.
fn letter_starts(round: &Round<'_>) -> Vec<(TopicId, Vec<Offset>)> {
    let state = round.broker.control().state();
    let start_of = |(over, many): (Over, &Many)| {
        let log = over.copy_of(&state, round.link, &many.copy)?.letter_log?;
        (state.links.mirror(log)?.starts != [many.letters_start]).then(|| (log, vec![many.letters_start]))
    };
    round.many().filter_map(start_of).collect()
}

/// The link's mirrored topics of events.
fn mirrors(round: &Round<'_>) -> Vec<(Rc<Topic>, Mirror)> {
    let state = round.broker.control().state();
    let own = state.links.mirrors_of(round.link).filter(|(id, mirror)| *id == mirror.topic);
    own.filter_map(|(id, mirror)| Some((state.topics.get(id)?.clone(), mirror.clone()))).collect()
}

/// Stops the link if the source is not the one that was mirrored. A link that has just been given goes on with another
/// source or topic if that has all the mirror's events.
async fn check_histories(round: &Round<'_>, topics: &[Listed]) -> Result<(), Problem> {
    let listed = BTreeMap::from_iter(topics.iter().map(|listed| (listed.name.as_str(), listed.id)));
    let mut adopted = Vec::new();
    for (topic, mirror) in mirrors(round) {
        let (source, name) = (listed.get(topic.name.as_str()).copied(), &topic.name);
        let cause = match source {
            _ if mirror.history.cluster != round.history.cluster && round.history.backup.is_none() => {
                "the source is another cluster than the one that was mirrored".to_owned()
            }
            _ if mirror.history != round.history => "the source has been restored from a backup".to_owned(),
            Some(id) if id != mirror.source && round.link.may_adopt => {
                format!("the source has made the topic {name:?} anew")
            }
            _ => continue,
        };
        let (sources, difference) = match source {
            Some(source) => compare(round, &topic, source).await?,
            // No topic has the id 0.
            None => (vec![(topic.id, TopicId(0))], None),
        };
        if difference.is_none() && round.link.may_adopt {
            adopted.extend(sources);
            continue;
        }
        // Within one history that stops only this mirror, whose follower says why.
        if mirror.history == round.history {
            continue;
        }
        let cause = difference.into_iter().fold(cause, |cause, difference| format!("{cause}, and {difference}"));
        diverge(round.broker, topic.id, mirror.history, shown(&round.link.config.remote, &cause)).await?;
        return Err(Problem::new(Code::Conflict, cause));
    }
    if round.link.may_adopt {
        round.step(Step::Adopt(round.history, adopted), None).await?;
    }
    Ok(())
}

/// Gives the source's id for the mirror and for each of its logs of scheduled events, and says how they differ, if they may.
async fn compare(
    round: &Round<'_>,
    topic: &Topic,
    source: TopicId,
) -> Result<(Vec<(TopicId, TopicId)>, Option<String>), Problem> {
    let ask = SurveyAsk { history: round.history, topic: source, hold: None, ends: Vec::new(), known: None };
    let Answer::Survey(survey) = round.source.call(&Ask::Survey(ask)).await? else { return out_of_place() };
    let Some((_, outline)) = survey.outline else { return out_of_place() };
    let (mut sources, mut logs) = (vec![(topic.id, source)], Vec::from_iter(topic.groups().map(|log| (log, source))));
    for (at, own) in topic.partitions.iter().enumerate().filter_map(|(at, it)| Some((at, it.schedule_log?))) {
        let Some(&Some(theirs)) = outline.schedule_logs.get(at) else {
            return Ok((sources, Some(format!("the source lacks the scheduled events of topic {:?}", topic.name))));
        };
        sources.push((own, theirs));
        logs.push((GroupId { topic: own, partition: PartitionId(0) }, theirs));
    }
    let compare = async |(log, source): (GroupId, TopicId)| {
        let end = round.broker.logs().confirmed_end(log).await?;
        let position = position(round.broker, log, end, (round.history, source)).await?;
        match round.source.call(&Ask::Compare(position)).await? {
            Answer::Same => Ok(None),
            Answer::Diverged(cause) => Ok(Some(cause)),
            _ => out_of_place(),
        }
    };
    let causes: Vec<_> = stream::iter(logs).map(compare).buffered(TOPICS_AT_ONCE).try_collect().await?;
    Ok((sources, causes.into_iter().flatten().next()))
}
