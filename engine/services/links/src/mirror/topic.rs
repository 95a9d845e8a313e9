//! One topic's part of a round: its settings, its subscriptions, their cursors, and its lag.

use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::{Broker, Problem};
use weirline_control::Topic;
use weirline_record::{Offset, TopicId};

use super::connection::out_of_place;
use super::cursors::Copied;
use super::progress::TopicStanding;
use super::settings;
use super::tail::end_of;
use super::turn::Round;
use crate::protocol::{Answer, Ask, Listed, MOST_OFFSET, Outline, SurveyAsk};

const ASKED_AT_ONCE: usize = 64;

/// What earlier rounds have learnt of a topic.
#[derive(Default)]
pub(super) struct Follower {
    /// With its digest.
    outline: Option<(u64, Rc<Outline>)>,
    /// The mirror, and how far each of its partitions is known to be durable.
    mirror: Option<TopicId>,
    ends: Vec<Offset>,
    cursors: Copied,
}

#[derive(Default)]
pub(super) struct Followed {
    pub standing: TopicStanding,
    /// Of the source's logs whose starts have moved, by the ids of their mirrors.
    pub starts: Vec<(TopicId, Vec<Offset>)>,
    pub is_whole: bool,
}

impl Follower {
    /// The mirror, and how far each of its partitions is durable.
    pub fn reach(&self) -> Option<(TopicId, &[Offset])> {
        Some((self.mirror?, &self.ends[..]))
    }

    pub async fn follow(&mut self, round: &Round<'_>, listed: &Listed) -> Followed {
        let mut followed = Followed::default();
        followed.standing.name.clone_from(&listed.name);
        if let Err(problem) = self.bring(round, listed, &mut followed).await {
            (followed.standing.problem, followed.standing.is_failing) = (Some(problem.detail), true);
        }
        followed
    }

    async fn bring(&mut self, round: &Round<'_>, listed: &Listed, followed: &mut Followed) -> Result<(), Problem> {
        let (broker, standing) = (round.broker, &mut followed.standing);
        let find = || broker.control().state().topics.named(round.link.tenant, &listed.name).cloned();
        let local = find();
        let link_of = |topic: &Topic| broker.control().state().links.mirror(topic.id).map(|it| it.link.clone());
        if local.as_ref().is_some_and(|topic| link_of(topic).as_ref() != Some(&round.link.name)) {
            standing.problem = Some("a topic of this name exists here, so the source's is not mirrored".into());
            followed.is_whole = true;
            return Ok(());
        }
        let source_of = |topic: &Topic| broker.control().state().links.mirror(topic.id).map(|it| it.source);
        if local.as_ref().is_some_and(|topic| source_of(topic) != Some(listed.id)) {
            let problem = "the source has made it anew; delete it here, and the new one is copied";
            (standing.problem, standing.is_failing, followed.is_whole) = (Some(problem.into()), true, true);
            return Ok(());
        }
        self.measure(broker, local.as_deref()).await?;
        let ask = SurveyAsk {
            history: round.history,
            topic: listed.id,
            hold: Some((round.hold.clone(), !listed.is_held)),
            ends: self.ends.clone(),
            known: self.outline.as_ref().map(|&(digest, _)| digest),
        };
        let Answer::Survey(survey) = round.source.call(&Ask::Survey(ask)).await? else { return out_of_place() };
        let survey = *survey;
        if let Some((digest, outline)) = survey.outline {
            self.cursors.forget_pages();
            self.outline = Some((digest, Rc::new(outline)));
        }
        let Some((_, outline)) = self.outline.clone() else { return out_of_place() };
        let starts: Vec<Offset> = survey.partitions.iter().map(|&(start, _)| start).collect();
        if starts.len() != outline.partitions as usize || starts.iter().any(|&start| start > MOST_OFFSET) {
            return out_of_place();
        }

        let is_changed = settings::follow_topic(round, listed, &outline, (&starts[..], &self.ends[..])).await?;
        let topic = find().ok_or_else(|| Problem::unavailable("the mirror has just been deleted"))?;
        standing.mirror = Some(topic.id);
        if is_changed {
            self.measure(broker, Some(&*topic)).await?;
        }
        let unscheduled = settings::follow_schedule_logs(round, &topic, &outline, &survey.schedule_logs).await?;
        let subscriptions = settings::follow_subscriptions(round, topic.id, &outline).await;
        if is_changed {
            self.cursors.forget_pages();
        }
        followed.is_whole = self.cursors.follow(round, (listed.id, &*topic), &outline, &mut self.ends).await?;
        if survey.partitions.iter().zip(&self.ends).any(|(&(_, theirs), &ours)| theirs > ours) {
            self.measure(broker, Some(&*topic)).await?;
        }

        let lacking = |(at, &(start, end)): (usize, &(Offset, Offset))| {
            end.0.saturating_sub(self.ends.get(at).map_or(start, |&ours| ours.max(start)).0)
        };
        let lag_events = survey.partitions.iter().enumerate().map(lacking).fold(unscheduled, u64::saturating_add);
        (standing.lag_events, standing.lag_ms) =
            (Some(lag_events), Some(if lag_events > 0 { survey.waited_ms } else { 0 }));
        (standing.problem, standing.is_failing) = (subscriptions.problem, subscriptions.is_failing);

        let state = broker.control().state();
        let companions = state.delivery.of_topic(topic.id).filter_map(|subscription| subscription.letter_log);
        let start_of = |log| {
            let source = state.links.mirror(log).filter(|mirror| mirror.history == round.history)?.source;
            survey.letter_logs.get(&source).map(|&start| (log, vec![start]))
        };
        let all = companions.filter_map(start_of).chain([(topic.id, starts)]);
        followed
            .starts
            .extend(all.filter(|(log, starts)| state.links.mirror(*log).is_some_and(|it| it.starts != *starts)));
        Ok(())
    }

    /// A deposed leader may give an end that is too low, so none is ever lowered.
    async fn measure(&mut self, broker: &Broker, topic: Option<&Topic>) -> Result<(), Problem> {
        if std::mem::replace(&mut self.mirror, topic.map(|topic| topic.id)) != self.mirror {
            (self.ends, self.cursors) = Default::default();
        }
        let ends = stream::iter(topic.into_iter().flat_map(Topic::groups)).map(|log| end_of(broker, log));
        let ends: Vec<Offset> = ends.buffered(ASKED_AT_ONCE).try_collect().await?;
        self.ends.resize(ends.len(), Offset(0));
        self.ends.iter_mut().zip(ends).for_each(|(known, end)| *known = end.max(*known));
        Ok(())
    }
}
