//! The bytes between two nodes: a version, a postcard head, then payloads that are shared and never copied.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Address, NodeId};
use weirline_replica::Packet;

use super::{Answer, Request, Response};
use crate::network::Lane;

const VERSION: u8 = weirline_control::FORMAT_VERSION;

#[derive(Serialize, Deserialize)]
pub(super) struct Sender<'a> {
    /// `None` until it has joined.
    pub(super) cluster: Option<u64>,
    pub(super) address: Address,
    /// The peer address of its core 0.
    pub(super) peer: &'a str,
}

pub(super) enum Body {
    Raft(Packet),
    Request(u64, Request),
    Answer(u64, Answer),
}

pub(super) struct Frame<'a> {
    pub(super) from: Sender<'a>,
    pub(super) to: NodeId,
    pub(super) body: Body,
}

#[derive(Serialize, Deserialize)]
enum Head {
    /// The rest of the frame is the packet.
    Raft,
    /// The call's number, the request, and the length of each payload that follows.
    Request(u64, Request, Vec<u32>),
    Answer(u64, Answer, Vec<u32>),
}

impl Body {
    /// Whether it may come from a node that has not joined. An answer needs a call's random number to have any effect.
    pub(super) fn is_open_to_strangers(&self) -> bool {
        matches!(self, Body::Request(_, Request::Probe | Request::Join(_)) | Body::Answer(..))
    }
}

impl<'a> Frame<'a> {
    pub(super) fn encode(self) -> (Lane, Vec<Bytes>) {
        let detach = |payload: Option<&mut Vec<Bytes>>| {
            let parts = payload.map(std::mem::take).unwrap_or_default();
            (parts.iter().map(|part| part.len() as u32).collect::<Vec<u32>>(), parts)
        };
        let (head, bulk, mut parts) = match self.body {
            Body::Raft(packet) => (Head::Raft, packet.is_bulk(), packet.encode()),
            Body::Request(call, mut request) => {
                let (lengths, parts) = detach(request.payload());
                (Head::Request(call, request, lengths), !parts.is_empty(), parts)
            }
            Body::Answer(call, mut answer) => {
                let (lengths, parts) = detach(answer.as_mut().ok().and_then(Response::payload));
                (Head::Answer(call, answer, lengths), !parts.is_empty(), parts)
            }
        };
        let head = postcard::to_extend(&(self.from, self.to, head), vec![VERSION]);
        parts.insert(0, head.expect("a frame's head serialises without failing").into());
        (if bulk { Lane::Bulk } else { Lane::Control }, parts)
    }

    pub(super) fn decode(bytes: &'a Bytes) -> Result<Frame<'a>, String> {
        let Some((&VERSION, rest)) = bytes.split_first() else {
            return Err(format!("its version is {:?}, and this build speaks {VERSION}", bytes.first()));
        };
        let ((from, to, head), rest) = postcard::take_from_bytes(rest).map_err(|error| error.to_string())?;
        let mut rest = bytes.slice_ref(rest);
        let mut attach = |payload: Option<&mut Vec<Bytes>>, lengths: Vec<u32>| {
            if lengths.iter().map(|&length| u64::from(length)).sum::<u64>() != rest.len() as u64 {
                return Err("its payloads do not fill it".to_owned());
            }
            if let Some(payload) = payload {
                payload.extend(lengths.into_iter().map(|length| rest.split_to(length as usize)));
            }
            Ok(())
        };
        let body = match head {
            Head::Request(call, mut request, lengths) => {
                attach(request.payload(), lengths)?;
                Body::Request(call, request)
            }
            Head::Answer(call, mut answer, lengths) => {
                attach(answer.as_mut().ok().and_then(Response::payload), lengths)?;
                Body::Answer(call, answer)
            }
            Head::Raft => Body::Raft(Packet::decode(rest).map_err(|error| error.to_string())?),
        };
        Ok(Frame { from, to, body })
    }
}

impl crate::Inspector<'_> {
    /// The frame between nodes that `bytes` decode to, encoded again.
    pub fn recode_frame(bytes: &Bytes) -> Option<Bytes> {
        Some(Frame::decode(bytes).ok()?.encode().1.concat().into())
    }
}

#[cfg(test)]
mod tests {
    use weirline_replica::GroupId;

    use super::*;

    fn append_frame(batch: &Bytes) -> (Lane, Vec<Bytes>) {
        let from = Sender { cluster: Some(7), address: Address::default(), peer: "a:1" };
        let request =
            Request::Append { group: GroupId::METADATA, dedup: crate::Dedup::Identity, batch: vec![batch.clone()] };
        Frame { from, to: NodeId(2), body: Body::Request(9, request) }.encode()
    }

    #[test]
    fn payload_is_shared_and_comes_back() {
        let batch = Bytes::from(vec![5; 100]);
        let (lane, parts) = append_frame(&batch);
        assert_eq!((lane, parts[1].as_ptr()), (Lane::Bulk, batch.as_ptr()));
        let bytes = Bytes::from(parts.concat());
        let Body::Request(9, Request::Append { batch: got, .. }) = Frame::decode(&bytes).unwrap().body else {
            panic!()
        };
        assert_eq!(got, [batch]);
    }

    #[test]
    fn cut_frame_and_newer_version_are_refused() {
        let mut bytes = append_frame(&Bytes::from_static(b"batch")).1.concat();
        for length in 0..bytes.len() {
            assert!(Frame::decode(&Bytes::copy_from_slice(&bytes[..length])).is_err(), "cut at {length}");
        }
        bytes[0] = VERSION + 1;
        assert!(Frame::decode(&bytes.into()).err().unwrap().contains("version"));
    }
}
