//! What the service needs of HTTP. A node gives it sockets, and the simulator a model of receivers.
//!
//! The service keeps the time limits, by dropping a future. An error's text is shown to the sink's tenant.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use http::{Request, Response};
use url::Url;

/// The most that is read of an answer's headers, and of its body. A longer body costs the connection.
pub const ANSWER_BYTES: usize = 64 << 10;

pub trait HttpClient {
    /// The way to the host of `url`. Unless `allow_private` is set, it dials only public addresses.
    fn dialer(&self, url: &Url, allow_private: bool) -> Box<dyn Dialer>;
}

pub trait Dialer {
    fn connect(&self) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, String>>;
}

/// Carries one request at a time, and closes when it is dropped.
pub trait Connection {
    /// Ends once the answer's head has come. The request's URI is a path and a query.
    fn send(&mut self, request: Request<Bytes>) -> LocalBoxFuture<'_, Result<Response<Body>, String>>;
}

pub type Body = LocalBoxStream<'static, Result<Bytes, String>>;
