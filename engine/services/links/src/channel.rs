//! What a link needs of the network. The service keeps the time limits, by dropping a future.
//!
//! An error's text is shown to the link's tenant.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use weirline_control::links::Remote;

/// The longest message to a source, and from one. The longest batch fits.
pub const REQUEST_BYTES: usize = 1 << 20;
pub const ANSWER_BYTES: usize = 64 << 20;

/// A core of the source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    /// `host:port`.
    pub address: String,
    /// The SHA-256 of its certificate, in hex.
    pub pin: String,
}

/// Unless `allow_private` is set, it dials only public addresses.
pub trait Dialer {
    /// A core of each live node of the cluster that has the base URL `server`.
    fn discover<'a>(
        &'a self,
        remote: &'a Remote,
        server: &'a str,
        allow_private: bool,
    ) -> LocalBoxFuture<'a, Result<Vec<Endpoint>, String>>;

    /// Ends once the source has admitted the token.
    fn connect<'a>(
        &'a self,
        remote: &'a Remote,
        to: &'a Endpoint,
        allow_private: bool,
    ) -> LocalBoxFuture<'a, Result<Channel<'static>, String>>;
}

/// Carries messages in order, each way, until it breaks or is dropped. It breaks soon after the other end falls silent.
pub struct Channel<'a> {
    pub sender: Box<dyn Sender + 'a>,
    pub receiver: Box<dyn Receiver>,
}

pub trait Sender {
    /// Sends the parts as one message. It waits only while a window of bytes is on its way, or unread.
    fn send(&mut self, parts: Vec<Bytes>) -> LocalBoxFuture<'_, Result<(), String>>;
}

pub trait Receiver {
    fn receive(&mut self) -> LocalBoxFuture<'_, Result<Bytes, String>>;
}
