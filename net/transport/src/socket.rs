//! A UDP socket with segmentation and receive offload, in quinn-proto's terms.

use std::cell::RefCell;
use std::io::{self, IoSliceMut};

use bytes::BytesMut;
use quinn_proto::Transmit;
use quinn_udp::{BATCH_SIZE, RecvMeta, UdpSocketState};

use crate::slots::Slots;

/// The kernel refuses a segmented send whose segments add up to more than one IP packet could hold.
const SEND_BYTES: usize = 65_507;
/// What one receive aims at, so that it is still in the cache when it is read.
pub(crate) const RECEIVE_BYTES: usize = 256 << 10;

thread_local! {
    static SLOTS: RefCell<Slots> = RefCell::default();
}

pub(crate) struct Socket {
    state: UdpSocketState,
    /// How many buffers the next receive may fill.
    slots: usize,
    /// The send that the kernel had no room for. Nothing passes it.
    blocked: Option<(Transmit, Vec<u8>)>,
}

impl Socket {
    pub fn new(socket: &socket2::Socket) -> io::Result<Socket> {
        Ok(Socket { state: UdpSocketState::new(socket.into())?, slots: BATCH_SIZE.min(4), blocked: None })
    }

    pub fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    /// The most datagrams of this size in one send.
    pub fn segments(&self, mtu: u16) -> usize {
        self.state.max_gso_segments().min(SEND_BYTES / usize::from(mtu)).max(1)
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Sends the start of `contents`, or keeps it for [`Socket::unblock`].
    pub fn send(&mut self, socket: &socket2::Socket, transmit: Transmit, contents: &[u8]) {
        let contents = &contents[..transmit.size];
        if self.try_send(socket, &transmit, contents).is_err() {
            self.blocked = Some((transmit, contents.to_vec()));
        }
    }

    pub fn unblock(&mut self, socket: &socket2::Socket) -> io::Result<()> {
        if let Some((transmit, contents)) = &self.blocked {
            self.try_send(socket, transmit, contents)?;
        }
        self.blocked = None;
        Ok(())
    }

    /// Fails only with `WouldBlock`. After any other error the datagrams count as lost.
    fn try_send(&self, socket: &socket2::Socket, transmit: &Transmit, contents: &[u8]) -> io::Result<()> {
        let &Transmit { destination, segment_size, src_ip, .. } = transmit;
        let ecn = transmit.ecn.and_then(|mark| quinn_udp::EcnCodepoint::from_bits(mark as u8));
        self.state.send(socket.into(), &quinn_udp::Transmit { destination, ecn, contents, segment_size, src_ip })
    }

    /// One call to the kernel. Each entry that it adds is datagrams of one sender. Tells whether more may wait.
    pub fn receive(&mut self, socket: &socket2::Socket, into: &mut Vec<(RecvMeta, BytesMut)>) -> bool {
        SLOTS.with_borrow_mut(|slots| {
            let (asked, mut metas) = (self.slots, [RecvMeta::default(); BATCH_SIZE]);
            let received = {
                let mut free = slots.prepare(asked);
                let mut buffers: [_; BATCH_SIZE] =
                    std::array::from_fn(|_| IoSliceMut::new(free.next().unwrap_or_default()));
                self.state.recv(socket.into(), &mut buffers[..asked], &mut metas[..asked])
            };
            let metas = match received {
                Ok(count) => &metas[..count],
                // Any other is an ICMP report or a passing lack of memory, and QUIC copes with a lost datagram.
                Err(error) => return error.kind() != io::ErrorKind::WouldBlock,
            };
            into.extend(metas.iter().copied().zip(slots.take(metas.iter().map(|meta| meta.len))));
            if metas.len() < asked {
                return false;
            }
            let mean_bytes = metas.iter().map(|meta| meta.len).sum::<usize>() / asked;
            self.slots = (RECEIVE_BYTES / mean_bytes.max(1)).clamp(1, BATCH_SIZE);
            true
        })
    }
}
