//! Asking several servers the same thing, so that a silent one costs a short wait and not a timeout.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::Error;

const HEAD_START: Duration = Duration::from_millis(100);

/// Starts the attempts in order, each when the one before has failed or used up its head start. Gives the first
/// success or the first refusal that no other server would answer differently.
pub(crate) async fn first_success<T>(attempts: Vec<impl Future<Output = Result<T, Error>>>) -> Result<T, Error> {
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut error = Error::Unreachable("there is no server to ask".to_owned());
    loop {
        running.extend(waiting.next());
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(answer)) => return Ok(answer),
                Some(Err(refusal @ Error::Server(_))) if !refusal.is_transient() => return Err(refusal),
                Some(Err(latest)) => error = latest,
                None => return Err(error),
            },
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}
