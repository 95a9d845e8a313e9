//! The producers behind `Client::publish`: one for each topic, made at its first event.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::OnceCell;
use weirline_record::EventRef;
use weirline_wire::Code;

use crate::cluster::Cluster;
use crate::{Error, Position, Producer, ProducerOptions, PublishError, lock};

/// Past this many, the one that has been unused for longest is closed.
const MOST_PRODUCERS: usize = 256;

type Place = Arc<OnceCell<Result<Producer, Error>>>;

#[derive(Default)]
pub(crate) struct ProducerPool(Mutex<HashMap<String, (Place, Instant)>>);

impl ProducerPool {
    pub async fn publish(
        &self,
        cluster: &Arc<Cluster>,
        topic: &str,
        event: EventRef<'_>,
    ) -> Result<Position, PublishError> {
        match self.publish_once(cluster, topic, event).await {
            // The topic may have been deleted and made again, and a producer belongs to the first.
            Err(PublishError::Rejected(cause)) if cause.code() == Some(Code::NotFound) => {
                self.publish_once(cluster, topic, event).await
            }
            ended => ended,
        }
    }

    async fn publish_once(
        &self,
        cluster: &Arc<Cluster>,
        topic: &str,
        event: EventRef<'_>,
    ) -> Result<Position, PublishError> {
        let place = self.place(topic);
        let started = place.get_or_init(|| Producer::start(cluster.clone(), topic, ProducerOptions::default())).await;
        let ended = match started {
            Ok(producer) => async { producer.send_raw(event).await?.await }.await,
            Err(cause) => Err(PublishError::Rejected(cause.clone())),
        };
        let is_gone = |error: &PublishError| error.cause().code() == Some(Code::NotFound);
        if started.is_err() || ended.as_ref().is_err_and(is_gone) {
            lock(&self.0).retain(|_, (kept, _)| !Arc::ptr_eq(kept, &place));
        }
        ended
    }

    fn place(&self, topic: &str) -> Place {
        let mut places = lock(&self.0);
        if let Some((place, used)) = places.get_mut(topic) {
            *used = Instant::now();
            return place.clone();
        }
        if places.len() >= MOST_PRODUCERS
            && let Some(oldest) = places.iter().min_by_key(|(_, (_, used))| *used).map(|(topic, _)| topic.clone())
        {
            places.remove(&oldest);
        }
        places.entry(topic.to_owned()).or_insert((Place::default(), Instant::now())).0.clone()
    }
}
