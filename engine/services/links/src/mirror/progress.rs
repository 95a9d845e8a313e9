//! How a link is doing, as the core that runs it sees it. The control state keeps only a time, and seldom.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::links::Link;
use weirline_record::TopicId;
use weirline_runtime::Signal;

use crate::api::LinkState;

/// How long a log's failure is shown. One that goes on failing is reported again sooner.
const TROUBLE_LIFE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TopicStanding {
    pub name: String,
    pub mirror: Option<TopicId>,
    pub lag_events: Option<u64>,
    pub lag_ms: Option<u64>,
    pub problem: Option<String>,
    /// The problem keeps events or cursors from being copied, and may pass.
    pub is_failing: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub has_connected: bool,
    /// Why the last round failed, other than in one topic.
    pub fault: Option<String>,
    /// What is not followed of the subscriptions over many topics.
    pub problem: Option<String>,
    pub lag_ms: Option<u64>,
    pub topics: Vec<TopicStanding>,
}

impl Standing {
    /// Of a link that has had no round on this core.
    pub fn unknown(link: &Link, now_ms: u64) -> Standing {
        Standing { lag_ms: link.synced_ms.map(|synced_ms| now_ms.saturating_sub(synced_ms)), ..Standing::default() }
    }

    pub fn state(&self) -> LinkState {
        match self.has_connected {
            _ if self.fault.is_some() || self.topics.iter().any(|topic| topic.is_failing) => LinkState::Failing,
            true => LinkState::Running,
            false => LinkState::Connecting,
        }
    }

    /// As of the last round that reached the source. It is unknown while that of a failing topic is.
    pub fn lag_events(&self) -> Option<u64> {
        let lags = self.topics.iter().filter_map(|topic| topic.lag_events);
        let is_known = self.topics.iter().all(|topic| topic.lag_events.is_some() || !topic.is_failing);
        (self.has_connected && is_known).then(|| lags.fold(0, u64::saturating_add))
    }
}

#[derive(Default)]
pub(super) struct Progress {
    standing: RefCell<Standing>,
    /// By this cluster's clock: when the mirrors last had all that the source had, and when the lags were measured.
    synced_ms: Cell<Option<u64>>,
    measured_ms: Cell<u64>,
    /// Past this, the next round is overdue, and the lags grow with the time.
    fresh_until: Cell<Duration>,
    troubles: RefCell<BTreeMap<TopicId, (Duration, String)>>,
    /// The rounds that have begun, and the last that ended with nothing left to copy or with no hope of that.
    begun: Cell<u64>,
    concluded: Cell<u64>,
    /// The first round that would do for a promotion.
    awaited: Cell<u64>,
    changed: Signal,
}

impl Progress {
    pub fn new(link: &Link) -> Progress {
        Progress { synced_ms: Cell::new(link.synced_ms), ..Progress::default() }
    }

    pub fn synced_ms(&self) -> Option<u64> {
        self.synced_ms.get()
    }

    pub fn begin_round(&self) {
        self.begun.update(|rounds| rounds + 1);
    }

    /// `is_whole` if no cursor had to be cut short. The round began at `began_ms`.
    pub fn end_round(&self, standing: Standing, is_whole: bool, began_ms: u64, fresh_until: Duration) {
        let mut lags = standing.topics.iter().filter(|it| it.mirror.is_some() || it.is_failing).map(|it| it.lag_ms);
        if let Some(lag_ms) = lags.try_fold(0, |most, lag_ms| Some(lag_ms?.max(most))) {
            self.synced_ms.set(Some(began_ms.saturating_sub(lag_ms)));
        }
        if is_whole && standing.lag_events() == Some(0) {
            self.concluded.set(self.begun.get());
        }
        self.standing.replace(standing);
        self.measured_ms.set(began_ms);
        self.fresh_until.set(fresh_until);
        self.changed.notify();
    }

    /// Says whether that is news.
    pub fn fail_round(&self, cause: String) -> bool {
        self.concluded.set(self.begun.get());
        self.fresh_until.set(Duration::ZERO);
        self.changed.notify();
        self.standing.borrow_mut().fault.replace(cause).is_none()
    }

    pub fn note_trouble(&self, mirror: TopicId, cause: String, now: Duration) {
        let mut troubles = self.troubles.borrow_mut();
        troubles.retain(|_, (at, _)| now < *at + TROUBLE_LIFE);
        troubles.insert(mirror, (now, cause));
    }

    /// Ends after a round that began later than the call, and left nothing or failed.
    pub async fn flush(&self) {
        let wanted = self.begun.get() + 1;
        self.awaited.set(wanted);
        self.changed.notify();
        self.changed.until(|| self.concluded.get() >= wanted).await;
    }

    /// Ends when the next round should not wait.
    pub async fn hurried(&self) {
        self.changed.until(|| self.awaited.get() > self.concluded.get()).await;
    }

    pub fn standing(&self, now: Duration, now_ms: u64) -> Standing {
        let (mut standing, troubles) = (self.standing.borrow().clone(), self.troubles.borrow());
        // The lags were measured at the beginning of a round. While rounds keep coming, they are shown as they were.
        let as_of_ms = if now <= self.fresh_until.get() { self.measured_ms.get() } else { now_ms };
        for topic in &mut standing.topics {
            topic.lag_ms =
                topic.lag_ms.map(|lag_ms| lag_ms.saturating_add(as_of_ms.saturating_sub(self.measured_ms.get())));
            let trouble = topic.mirror.and_then(|mirror| troubles.get(&mirror));
            if let Some((_, cause)) = trouble.filter(|(at, _)| now < *at + TROUBLE_LIFE && topic.lag_events != Some(0))
            {
                (topic.problem, topic.is_failing) = (Some(cause.clone()), true);
            }
        }
        Standing { lag_ms: self.synced_ms.get().map(|synced_ms| as_of_ms.saturating_sub(synced_ms)), ..standing }
    }
}
