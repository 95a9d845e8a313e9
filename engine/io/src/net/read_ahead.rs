//! The socket beneath TLS. rustls reads 4 KiB at a time, so a large body would cost a system call for each.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{AsyncRead, AsyncWrite};

use super::TcpStream;

const MOST_BYTES: usize = 256 << 10;

/// It reads ahead only as far as its owner has asked for plain bytes, and holds no buffer in between.
pub(super) struct ReadAhead {
    tcp: TcpStream,
    pub wanted_bytes: usize,
    buffer: Vec<u8>,
    taken: usize,
}

impl ReadAhead {
    pub fn new(tcp: TcpStream) -> ReadAhead {
        ReadAhead { tcp, wanted_bytes: 0, buffer: Vec::new(), taken: 0 }
    }

    pub fn has_bytes(&self) -> bool {
        !self.buffer.is_empty()
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.buffer.is_empty() {
            if this.wanted_bytes <= out.len() {
                return Pin::new(&mut this.tcp).poll_read(context, out);
            }
            let mut buffer = Vec::new();
            ready!(this.tcp.poll_append(context, &mut buffer, this.wanted_bytes.min(MOST_BYTES)))?;
            this.buffer = buffer;
        }
        let count = io::Read::read(&mut &this.buffer[this.taken..], out)?;
        this.taken += count;
        if this.taken == this.buffer.len() {
            (this.buffer, this.taken) = (Vec::new(), 0);
        }
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for ReadAhead {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, buffer)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(context, buffers)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_close(context)
    }
}
