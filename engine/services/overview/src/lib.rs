//! What an operator looks at: every topic and subscription with the worst first, and a topic's newest events.
//!
//! A figure that a silent node holds a part of is unknown, and never shown as smaller than it is.

#![forbid(unsafe_code)]

mod figures;
mod history;
mod lists;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, WeakShared};
use weirline_broker::{Broker, Context, Problem, Rule};
use weirline_groups::Lags;
use weirline_record::TenantId;

use self::figures::Figures;
pub use self::history::{History, HistoryQuery};
pub use self::lists::{ListQuery, Only, Sort, SubscriptionRows, TopicRows};

type Gathering = WeakShared<LocalBoxFuture<'static, Rc<Figures>>>;

#[derive(Clone)]
pub struct Overview {
    broker: Broker,
    lags: Lags,
    gathering: Rc<RefCell<BTreeMap<TenantId, Gathering>>>,
}

impl Overview {
    pub fn new(broker: &Broker, lags: &Lags) -> Overview {
        Overview { broker: broker.clone(), lags: lags.clone(), gathering: Rc::default() }
    }

    /// A page of the topics that the caller has a grant on.
    pub async fn topics(&self, context: &Context, query: ListQuery) -> Result<TopicRows, Problem> {
        query.check()?;
        let figures = self.figures(context).await?;
        Ok(lists::topics(&self.broker.control().state(), &figures, context, &query))
    }

    /// A page of the subscriptions and Kafka groups that the caller may see, in all topics.
    pub async fn subscriptions(&self, context: &Context, query: ListQuery) -> Result<SubscriptionRows, Problem> {
        query.check()?;
        let figures = self.figures(context).await?;
        Ok(lists::subscriptions(&self.broker.control().state(), &figures, context, &query))
    }

    /// A page of a topic's events, from all its partitions, with the newest first.
    pub async fn history(&self, context: &Context, topic: &str, query: HistoryQuery) -> Result<History, Problem> {
        history::page(&self.broker, context, topic, query).await
    }

    /// All of a tenant who ask while its figures are being gathered share them, so callers cannot flood the nodes.
    async fn figures(&self, context: &Context) -> Result<Rc<Figures>, Problem> {
        self.broker.access().permit(context, Rule::Admitted)?;
        self.broker.control().try_catch_up().await?;
        let tenant = context.tenant();
        let under_way = |it: &Gathering| it.upgrade().filter(|it| it.peek().is_none());
        self.gathering.borrow_mut().retain(|_, it| under_way(it).is_some());
        let joined = self.gathering.borrow().get(&tenant).and_then(under_way);
        let figures = joined.unwrap_or_else(|| {
            let (broker, lags) = (self.broker.clone(), self.lags.clone());
            async move { Rc::new(Figures::gather(&broker, &lags, tenant).await) }.boxed_local().shared()
        });
        self.gathering.borrow_mut().extend(figures.downgrade().map(|it| (tenant, it)));
        Ok(figures.await)
    }
}
