//! Starting and stopping a node. Core 0 leads both, and the other cores follow its word.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use weirline_cluster::Identity;
use weirline_core::{Phase, StartError};
use weirline_replica::Group;

use crate::shard::{FIRST_CORE, Shard};

/// How long each step of a graceful leave may take. Past it the cluster notices by itself, as after a crash.
const LEAVE_STEP: Duration = Duration::from_secs(2);

pub(crate) async fn run(shard: &Rc<Shard>) -> Result<(), StartError> {
    if shard.address.core != FIRST_CORE {
        shard.presence.reached(Phase::Stopped).await;
        return Ok(());
    }
    shard.settings.check().map_err(StartError::Settings)?;
    let mut life = pin!(live(shard));
    if let Either::Left((error, _)) = select(life.as_mut(), pin!(shard.presence.reached(Phase::Leaving))).await {
        return Err(error);
    }
    // The session is still renewed while the leases are handed over. A refusal no longer matters.
    let renewing = async {
        life.await;
        pending::<()>().await;
    };
    select(pin!(leave(shard)), pin!(renewing)).await;
    shard.tell_all_cores(|shard| shard.presence.advance(Phase::Stopped));
    Ok(())
}

pub(crate) async fn shut_down(shard: &Rc<Shard>) {
    shard.tell_all_cores(|shard| shard.presence.advance(Phase::Leaving));
    shard.presence.reached(Phase::Stopped).await;
}

async fn live(shard: &Rc<Shard>) -> StartError {
    let (identity, group) = match open(shard).await {
        Ok(opened) => opened,
        Err(error) => return error,
    };
    let failure = shard.core.control_log.failure(&group);
    let member = async {
        shard.cluster.found(&identity).await;
        // A task of its own, which no failure cuts short: leaving waits for the replicas that it has begun to open.
        let ((sender, started), starting) = (oneshot::channel(), shard.clone());
        shard.runtime.spawn(async move { drop(sender.send(start_serving(&starting).await)) });
        let serve = async {
            match started.await {
                Ok(Err(error)) => error,
                _ => pending().await,
            }
        };
        select(pin!(shard.cluster.keep_session(&identity)), pin!(serve)).await.factor_first().0
    };
    select(pin!(failure), pin!(member)).await.factor_first().0
}

async fn open(shard: &Rc<Shard>) -> Result<(Identity, Group), StartError> {
    crate::contract::check(shard).await?;
    weirline_core::keep_reserve(&shard.core).await;
    shard.cluster.open().await
}

async fn start_serving(shard: &Rc<Shard>) -> Result<(), StartError> {
    // With a session, a core has applied this boot's registration, and so all that came before it.
    let started = shard.on_all_cores(|shard| async move {
        shard.presence.changed.until(|| shard.session().is_some()).await;
        shard.core.view.applied.until(|| shard.state().is_formed()).await;
        shard.partitions.start().await
    });
    started.await.into_iter().collect::<Result<(), StartError>>()?;
    weirline_migration::complete(&shard.core, &shard.partitions).await;
    if shard.state().is_migrating() {
        return Ok(());
    }
    shard.delivery.start().await;
    shard.access.start().await;
    shard.on_all_cores(|shard| async move { shard.presence.advance(Phase::Serving) }).await;
    Ok(())
}

async fn leave(shard: &Rc<Shard>) {
    shard.delivery.drain().await;
    // The session ends first: others hand no leadership to a node without one.
    shard.runtime.timeout(LEAVE_STEP, shard.cluster.resign()).await;
    shard.on_all_cores(|shard| async move { shard.partitions.hand_over(LEAVE_STEP).await }).await;
    if let Some(group) = shard.core.control_log.group() {
        shard.cluster.hand_over(LEAVE_STEP).await;
        shard.on_all_cores(|shard| async move { shard.partitions.close().await }).await;
        group.close().await;
    }
}
