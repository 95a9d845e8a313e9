//! Tells a network that blocks UDP from a cluster that is down: the nodes then answer over HTTP, and none over QUIC.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::IgnoredAny;

use crate::Error;
use crate::cluster::Cluster;
use crate::session::Purpose;

/// Before and after the HTTP request. The second wait spares a node that was only slow, or has just come back.
const HANDSHAKE_WAIT: Duration = Duration::from_millis(1500);

pub(crate) async fn check_quic(cluster: &Arc<Cluster>) -> Result<(), Error> {
    let targets = cluster.targets(&[]);
    let mut handshakes: FuturesUnordered<_> = targets.iter().map(|it| cluster.open(it, Purpose::Lookup)).collect();
    let http_answers = async {
        tokio::time::sleep(HANDSHAKE_WAIT).await;
        let answers = cluster.get::<IgnoredAny>("/v1/cluster").await.is_ok();
        tokio::time::sleep(HANDSHAKE_WAIT).await;
        answers
    };
    // A handshake that ends in any way, a refusal too, is not the silence of a firewall.
    let is_blocked = tokio::select! {
        biased;
        _ = handshakes.next() => false,
        answers = http_answers => answers,
    };
    if !is_blocked {
        return Ok(());
    }
    let addresses = targets.iter().map(|target| target.address.as_str()).collect::<Vec<_>>().join(", ");
    Err(Error::Unreachable(format!(
        "the cluster answers over HTTP but not over QUIC, so UDP to {addresses} seems to be blocked; \
         a node needs that port open, and the next one for each further core"
    )))
}
