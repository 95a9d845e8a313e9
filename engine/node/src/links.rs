//! The way from a core to the sources of its links: HTTP to find their nodes, and QUIC to copy.

use futures_util::future::LocalBoxFuture;
use weirline_services::links::{Channel, Dialer, Endpoint, Remote};

pub(crate) struct RealDialer {
    pub mtu: u16,
}

impl Dialer for RealDialer {
    fn discover<'a>(
        &'a self,
        remote: &'a Remote,
        server: &'a str,
        allow_private: bool,
    ) -> LocalBoxFuture<'a, Result<Vec<Endpoint>, String>> {
        Box::pin(weirline_http::list_source(remote, server, allow_private))
    }

    fn connect<'a>(
        &'a self,
        remote: &'a Remote,
        to: &'a Endpoint,
        allow_private: bool,
    ) -> LocalBoxFuture<'a, Result<Channel<'static>, String>> {
        Box::pin(weirline_quic::dial_source(self.mtu, remote, to, allow_private))
    }
}
