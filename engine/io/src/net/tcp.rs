//! TCP on a core. Reads and writes go straight between the socket and the caller's buffer.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{AsyncRead, AsyncWrite};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::readiness::{Interest, Readiness};
use crate::{blocking, sleep, yield_if_needed};

const ACCEPT_RETRY: Duration = Duration::from_millis(250);
/// A peer that vanishes is noticed after about two minutes, even on a connection that says nothing.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// One core's listener.
pub struct TcpListener {
    readable: RefCell<Readiness>,
    socket: std::net::TcpListener,
    address: SocketAddr,
}

impl TcpListener {
    /// Attaches a listener from [`crate::bind_tcp`] to this core.
    pub fn new(socket: std::net::TcpListener) -> io::Result<TcpListener> {
        socket.set_nonblocking(true)?;
        let readable = RefCell::new(Readiness::new(socket.as_raw_fd(), Interest::Read)?);
        Ok(TcpListener { readable, address: socket.local_addr()?, socket })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next connection, for one task at a time. Failures, such as a lack of descriptors, are logged and
    /// ridden out. Dropping the future loses no connection.
    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            yield_if_needed().await;
            let accepted =
                poll_fn(|context| self.readable.borrow_mut().poll_io(context, || self.socket.accept())).await;
            match accepted.and_then(|(socket, peer)| Ok((TcpStream::new(socket)?, peer))) {
                Ok(connection) => return connection,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(address = %self.address, %error, "cannot accept a connection");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

/// A TCP connection, with Nagle's delay off.
pub struct TcpStream {
    readable: Readiness,
    writable: Readiness,
    socket: std::net::TcpStream,
}

impl TcpStream {
    fn new(socket: std::net::TcpStream) -> io::Result<TcpStream> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let readable = Readiness::new(socket.as_raw_fd(), Interest::Read)?;
        let writable = Readiness::new(socket.as_raw_fd(), Interest::Write)?;
        Ok(TcpStream { readable, writable, socket })
    }

    /// Connects to `address`. The caller sets the deadline.
    pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect_socket(Socket::new(Domain::for_address(address), Type::STREAM, None)?, address).await
    }

    /// Connects from `local`, unless that is unspecified. What has not left when the connection is dropped never will.
    pub async fn connect_from(local: IpAddr, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        if !local.is_unspecified() {
            socket.bind(&SocketAddr::new(local, 0).into())?;
        }
        TcpStream::connect_socket(socket, address).await
    }

    async fn connect_socket(socket: Socket, address: SocketAddr) -> io::Result<TcpStream> {
        let mut stream = TcpStream::new(socket.into())?;
        match SockRef::from(&stream.socket).connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                poll_fn(|context| stream.writable.poll_ready(context)).await?;
                stream.socket.take_error()?.map_or(Ok(stream), Err)
            }
            result => result.map(|()| stream),
        }
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// Waits for input and gives its first byte, which stays to be read. `None` at the end of the input.
    pub async fn peek(&mut self) -> io::Result<Option<u8>> {
        let mut first = [0];
        let count = poll_fn(|context| self.readable.poll_io(context, || self.socket.peek(&mut first))).await?;
        Ok((count > 0).then_some(first[0]))
    }

    /// The waits for reading and for writing, and the socket, which must outlive them.
    pub(super) fn into_parts(self) -> (Readiness, Readiness, std::net::TcpStream) {
        (self.readable, self.writable, self.socket)
    }

    /// Appends up to `most` bytes to `buffer`, and says how many.
    pub(super) fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        most: usize,
    ) -> Poll<io::Result<usize>> {
        buffer.reserve_exact(most);
        let count = std::task::ready!(self.poll_read_uninit(context, &mut buffer.spare_capacity_mut()[..most]))?;
        // SAFETY: the read has initialised that many bytes past the end.
        unsafe { buffer.set_len(buffer.len() + count) };
        Poll::Ready(Ok(count))
    }

    /// Reads into memory that need not be initialised, and says how many of its first bytes now are.
    pub(super) fn poll_read_uninit(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<usize>> {
        self.readable.poll_io(context, || SockRef::from(&self.socket).recv(buffer))
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.readable.poll_io(context, || io::Read::read(&mut this.socket, buffer))
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.writable.poll_io(context, || this.socket.write(buffer))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.writable.poll_io(context, || this.socket.write_vectored(buffers))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket.shutdown(std::net::Shutdown::Write))
    }
}

/// The addresses of `host`, looked up off the core. An IP address, with or without brackets, needs no look-up.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let host = host.to_owned();
    blocking::NAMES.run(move || Ok((host.as_str(), port).to_socket_addrs()?.collect())).await
}
