//! Starting and stopping a node. Core 0 leads both, and the other cores follow its word.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use weirline_access::Access;
use weirline_cluster::{Cluster, Identity};
use weirline_core::{Core, FIRST_CORE, Phase, StartError};
use weirline_delivery::Delivery;
use weirline_partition::Partitions;
use weirline_replica::Group;
use weirline_runtime::Siblings;

use crate::contract;
use crate::settings::Settings;

/// How long each step of a graceful leave may take. Past it the cluster notices by itself, as after a crash.
const LEAVE_STEP: Duration = Duration::from_secs(2);

pub(crate) struct Lifecycle {
    pub core: Rc<Core>,
    pub settings: Arc<Settings>,
    pub partitions: Rc<Partitions>,
    pub cluster: Rc<Cluster>,
    pub access: Rc<Access>,
    pub delivery: Rc<Delivery>,
    pub siblings: Siblings<Lifecycle>,
}

impl Lifecycle {
    pub async fn run(&self) -> Result<(), StartError> {
        if self.core.address.core != FIRST_CORE {
            self.core.presence.reached(Phase::Stopped).await;
            return Ok(());
        }
        self.settings.check().map_err(StartError::Settings)?;
        let mut life = pin!(self.live());
        if let Either::Left((error, _)) = select(life.as_mut(), pin!(self.core.presence.reached(Phase::Leaving))).await
        {
            return Err(error);
        }
        // The session is still renewed while the leases are handed over. A refusal no longer matters.
        let renewing = async {
            life.await;
            pending::<()>().await;
        };
        select(pin!(self.leave()), pin!(renewing)).await;
        self.siblings.tell_all(|there| there.core.presence.advance(Phase::Stopped));
        Ok(())
    }

    pub async fn shut_down(&self) {
        self.siblings.tell_all(|there| there.core.presence.advance(Phase::Leaving));
        self.core.presence.reached(Phase::Stopped).await;
    }

    async fn live(&self) -> StartError {
        let (identity, group) = match self.open().await {
            Ok(opened) => opened,
            Err(error) => return error,
        };
        let failure = self.core.control_log.failure(&group);
        let member = async {
            self.cluster.found(&identity).await;
            // A task of its own, which no failure cuts short: leaving waits for the replicas that it has begun to open.
            let ((sender, started), starting) = (oneshot::channel(), self.siblings.own());
            self.core.runtime.spawn(async move { drop(sender.send(starting.start_serving().await)) });
            let serve = async {
                match started.await {
                    Ok(Err(error)) => error,
                    _ => pending().await,
                }
            };
            select(pin!(self.cluster.keep_session(&identity)), pin!(serve)).await.factor_first().0
        };
        select(pin!(failure), pin!(member)).await.factor_first().0
    }

    async fn open(&self) -> Result<(Identity, Group), StartError> {
        contract::check(&*self.core.disk, &self.settings).await?;
        weirline_core::keep_reserve(&self.core).await;
        self.cluster.open().await
    }

    async fn start_serving(&self) -> Result<(), StartError> {
        let old_journals = self.partitions.host.old_journals().await?;
        let has_old_journals = !old_journals.is_empty();
        // With a session, a core has applied this boot's registration, and so all that came before it.
        let started = self.siblings.on_all(move |there| async move {
            there.core.presence.changed.until(|| there.core.presence.session().is_some()).await;
            there.core.view.applied.until(|| there.core.view.state().is_formed()).await;
            there.partitions.start(has_old_journals).await
        });
        started.await.into_iter().collect::<Result<(), StartError>>()?;
        self.partitions.host.remove_replayed(old_journals).await?;
        weirline_migration::complete(&self.core, &self.partitions).await;
        if self.core.view.state().is_migrating() {
            return Ok(());
        }
        self.delivery.start().await;
        self.access.start().await;
        self.siblings.on_all(|there| async move { there.core.presence.advance(Phase::Serving) }).await;
        Ok(())
    }

    async fn leave(&self) {
        self.delivery.drain().await;
        // The session ends first: others hand no leadership to a node without one.
        self.core.runtime.timeout(LEAVE_STEP, self.cluster.resign()).await;
        self.siblings.on_all(|there| async move { there.partitions.hand_over(LEAVE_STEP).await }).await;
        if let Some(group) = self.core.control_log.group() {
            self.cluster.hand_over(LEAVE_STEP).await;
            self.siblings.on_all(|there| async move { there.partitions.close().await }).await;
            group.close().await;
        }
    }
}
