//! Webhooks: each sink is an attached consumer that turns deliveries into requests and answers into settlements.
//!
//! Retries, backoff, order and dead letters are the dispatcher's. This file starts and stops one core's senders as the
//! engine assigns them; `sender` paces one sink, `message` writes its requests, `dial` and `line` carry them,
//! `verdict` reads the answers, `breaker` tells the receiver's failures from an event's, and `health` reports them.

mod breaker;
mod dial;
mod health;
mod line;
mod message;
mod sender;
mod settings;
mod verdict;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use weirline_broker::Engine;
use weirline_broker::delivery::Webhook;
use weirline_io::{Shutdown, sleep, spawn, timeout};
use weirline_record::SubscriptionId;

use self::dial::Trust;
use self::line::Census;
pub use self::settings::Settings;

/// The wait before a sender that the engine turned away attaches again.
const ATTACH_DELAY: Duration = Duration::from_millis(250);
/// How long requests in flight may take once the node is stopping.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// What the senders of one core share.
struct Shared {
    settings: Settings,
    trust: Rc<Trust>,
    census: Census,
}

/// A sender's task. Dropping this ends it at once.
struct Running {
    webhook: Rc<Webhook>,
    /// Tells it to finish its requests, and end.
    leave: Shutdown,
    ended: Shutdown,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.ended.trigger();
    }
}

/// Sends this core's webhooks until `shutdown` is triggered. The engine must run until it returns.
pub async fn serve(engine: Engine, shutdown: Shutdown, settings: Settings) {
    let trust = Rc::new(Trust::new(settings.authorities.clone()));
    let shared = Rc::new(Shared { settings, trust, census: Census::default() });
    let mut running = BTreeMap::<SubscriptionId, Running>::new();
    let mut leaving = Vec::<Running>::new();
    let follow = async {
        engine.ready().await;
        loop {
            let (ours, changed) = engine.webhooks();
            let moved = running.extract_if(.., |id, sender| !ours.contains(id) || !sender.webhook.is_current());
            leaving.extend(moved.map(|(_, sender)| sender));
            leaving.retain(|sender| sender.webhook.is_current() && !sender.ended.is_triggered());
            leaving.iter().for_each(|sender| sender.leave.trigger());
            for id in ours {
                if !running.contains_key(&id) {
                    running.extend(engine.webhook(id).map(|webhook| (id, start(&shared, webhook))));
                }
            }
            changed.await;
        }
    };
    shutdown.until(follow).await;
    leaving.extend(running.into_values());
    leaving.iter().for_each(|sender| sender.leave.trigger());
    timeout(DRAIN_LIMIT, join_all(leaving.iter().map(|sender| sender.ended.wait()))).await;
}

fn start(shared: &Rc<Shared>, webhook: Webhook) -> Running {
    let running = Running { webhook: Rc::new(webhook), leave: Shutdown::new(), ended: Shutdown::new() };
    let (shared, webhook) = (shared.clone(), running.webhook.clone());
    let (leave, ended) = (running.leave.clone(), running.ended.clone());
    spawn(async move {
        let send = async {
            while !leave.is_triggered() {
                if let Err(problem) = sender::run(&shared, &webhook, &leave).await {
                    let (topic, subscription) = (&webhook.topic, &webhook.subscription);
                    tracing::debug!(topic, subscription, %problem, "a webhook's consumer has ended");
                }
                leave.until(sleep(ATTACH_DELAY)).await;
            }
        };
        ended.until(send).await;
        ended.trigger();
    });
    running
}
