//! Publications that wait for the check of their schemas, or for their claims. A producer's later batches wait behind them, which keeps its order.
//!
//! Each holds its share of the core's publish memory, and that bounds them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_access::Context;
use weirline_control::Topic;
use weirline_core::{Core, Problem};
use weirline_partition::Partitions;
use weirline_record::ProducerId;
use weirline_replica::GroupId;

use super::{Claims, Publication};
use crate::schemas::Checker;

pub(super) type Line = (GroupId, ProducerId);

pub(super) struct Held {
    core: Rc<Core>,
    partitions: Rc<Partitions>,
    pub checker: Rc<Checker>,
    /// The number of each line's last batch, and what ends once that has had its turn.
    last: RefCell<BTreeMap<Line, (u64, oneshot::Receiver<()>)>>,
    numbered: Cell<u64>,
}

impl Held {
    pub fn new(core: &Rc<Core>, partitions: &Rc<Partitions>, checker: &Rc<Checker>) -> Rc<Held> {
        Rc::new(Held {
            core: core.clone(),
            partitions: partitions.clone(),
            checker: checker.clone(),
            last: RefCell::default(),
            numbered: Cell::new(0),
        })
    }

    pub fn has(&self, line: Line) -> bool {
        self.last.borrow().contains_key(&line)
    }

    /// Appends `publication` once its data is checked and its claims are made, and after those before it in its line.
    pub fn append_in_turn<P: Publication>(
        self: &Rc<Self>,
        context: &Context,
        topic: &Rc<Topic>,
        publication: P,
        claims: Claims,
    ) -> impl Future<Output = Result<P::Stored, Problem>> + use<P> {
        let (held, line) = (self.clone(), publication.line(topic));
        held.numbered.update(|numbered| numbered + 1);
        let (number, (turn, turn_over), (answer, answered)) =
            (held.numbered.get(), oneshot::channel(), oneshot::channel());
        let before = line.and_then(|line| held.last.borrow_mut().insert(line, (number, turn_over)));
        let (context, topic) = (context.clone(), topic.clone());
        self.core.runtime.spawn(async move {
            let claimed = async {
                if !topic.schemas.is_empty() {
                    held.checker.check(&topic, publication.submitted()).await?;
                }
                claims.make(&held.core, &held.partitions, &context, &topic).await
            };
            let claimed = claimed.await;
            if let Some((_, turn_over)) = before {
                let _ = turn_over.await;
            }
            let appending = claimed.and_then(|()| publication.append(&held.partitions, &topic));
            if let Some(line) = line {
                held.last.borrow_mut().extract_if(line..=line, |_, last| last.0 == number).for_each(drop);
            }
            drop(turn);
            let _ = answer.send(appending);
        });
        async move {
            let stopped = |_| Problem::unavailable("the node is stopping").with_unknown_outcome();
            answered.await.map_err(stopped)??.await
        }
    }
}
