//! The bytes between two nodes: a version, a postcard head, a postcard message, then payloads that are never copied.

use bytes::{Buf, Bytes};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_record::{Address, NodeId};
use weirline_replica::Packet;

use crate::{Lane, Pieces, Problem, Request};

const VERSION: u8 = weirline_control::FORMAT_VERSION;
/// Enough for most heads with their messages, so that the buffer need not grow.
const HEAD_BYTES: usize = 128;

/// The lane of a frame, and its parts.
pub(super) type Frame = (Lane, Vec<Bytes>);
pub(super) type Answer<R> = Result<<R as Request>::Response, Problem>;
type Payload<T> = fn(&mut T) -> Option<&mut Vec<Bytes>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Sender<'a> {
    /// `None` until it has joined.
    pub(super) cluster: Option<u64>,
    pub(super) address: Address,
    /// The peer address of its core 0.
    pub(super) peer: &'a str,
}

/// What the rest of the frame is.
#[derive(Serialize, Deserialize)]
pub(super) enum Kind<'a> {
    Raft,
    Request { call: u64, name: &'a str },
    Answer { call: u64 },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Head<'a> {
    #[serde(borrow)]
    pub(super) from: Sender<'a>,
    pub(super) to: NodeId,
    pub(super) kind: Kind<'a>,
}

impl<'a> Head<'a> {
    /// The head of a frame, from its first piece, and the head's length.
    pub(super) fn decode(frame: &'a [u8]) -> Result<(Head<'a>, usize), String> {
        let Some((&VERSION, rest)) = frame.split_first() else {
            return Err(format!("its version is {:?}, and this build speaks {VERSION}", frame.first()));
        };
        let (head, rest) = postcard::take_from_bytes(rest).map_err(|error| error.to_string())?;
        Ok((head, frame.len() - rest.len()))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEAD_BYTES);
        bytes.push(VERSION);
        postcard::to_extend(self, bytes).expect("a head serialises without failing")
    }

    pub(super) fn with_packet(&self, packet: Packet) -> Frame {
        let lane = if packet.is_bulk() { Lane::Bulk } else { Lane::Control };
        let mut parts = packet.encode();
        parts.insert(0, self.encode().into());
        (lane, parts)
    }

    pub(super) fn with_request<R: Request>(&self, request: R) -> Frame {
        self.with_message(request, R::payload)
    }

    pub(super) fn with_answer<R: Request>(&self, answer: Answer<R>) -> Frame {
        self.with_message(answer, answer_payload::<R>)
    }

    /// Reads as the answer to a request of any type.
    pub(super) fn with_refusal(&self, problem: Problem) -> Frame {
        self.with_message(Err::<(), _>(problem), |_| None)
    }

    fn with_message<T: Serialize>(&self, mut message: T, payload: Payload<T>) -> Frame {
        let mut parts = payload(&mut message).map(std::mem::take).unwrap_or_default();
        let lengths: Vec<u32> = parts.iter().map(|part| part.len() as u32).collect();
        let lane = if parts.is_empty() { Lane::Control } else { Lane::Bulk };
        let first = postcard::to_extend(&(message, lengths), self.encode());
        parts.insert(0, first.expect("a message serialises without failing").into());
        (lane, parts)
    }
}

fn answer_payload<R: Request>(answer: &mut Answer<R>) -> Option<&mut Vec<Bytes>> {
    answer.as_mut().ok().and_then(R::response_payload)
}

pub(super) fn decode_request<R: Request>(bytes: Pieces) -> Result<R, String> {
    decode_message(bytes, R::payload)
}

pub(super) fn decode_answer<R: Request>(bytes: Pieces) -> Result<Answer<R>, String> {
    decode_message(bytes, answer_payload::<R>)
}

fn decode_message<T: DeserializeOwned>(mut bytes: Pieces, payload: Payload<T>) -> Result<T, String> {
    let ((mut message, lengths), rest): ((T, Vec<u32>), _) =
        postcard::take_from_bytes(bytes.chunk()).map_err(|error| error.to_string())?;
    let message_bytes = bytes.chunk().len() - rest.len();
    bytes.advance(message_bytes);
    if lengths.iter().map(|&length| u64::from(length)).sum::<u64>() != bytes.remaining() as u64 {
        return Err("its payloads do not fill it".to_owned());
    }
    if let Some(payload) = payload(&mut message) {
        payload.extend(lengths.into_iter().map(|length| bytes.copy_to_bytes(length as usize)));
    }
    Ok(message)
}

/// For the fuzzer: the frame that `bytes` decode to, encoded again. Every message is read as a list of payloads.
pub fn recode_frame(bytes: &Bytes) -> Option<Bytes> {
    #[derive(Serialize, Deserialize)]
    struct Parts(#[serde(skip)] Vec<Bytes>, Option<Problem>);

    let (head, head_bytes) = Head::decode(bytes).ok()?;
    let rest = Pieces::from(bytes.slice(head_bytes..));
    let payload: Payload<Parts> = |parts| Some(&mut parts.0);
    let (_, parts) = match head.kind {
        Kind::Raft => head.with_packet(Packet::decode(rest).ok()?),
        _ => head.with_message(decode_message(rest, payload).ok()?, payload),
    };
    Some(parts.concat().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Serialize, Deserialize)]
    struct Store {
        key: u32,
        #[serde(skip)]
        parts: Vec<Bytes>,
    }

    impl Request for Store {
        const NAME: &'static str = "test.store";
        type Response = String;

        fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
            Some(&mut self.parts)
        }
    }

    fn head() -> Head<'static> {
        let from = Sender { cluster: Some(7), address: Address::default(), peer: "a:1" };
        Head { from, to: NodeId(2), kind: Kind::Request { call: 9, name: Store::NAME } }
    }

    fn decode(frame: &Bytes) -> Result<Store, String> {
        decode_request(frame.slice(Head::decode(frame)?.1..).into())
    }

    #[test]
    fn payload_is_shared_and_comes_back() {
        let batch = Bytes::from(vec![5; 100]);
        let (lane, parts) = head().with_request(Store { key: 3, parts: vec![batch.clone()] });
        assert_eq!((lane, parts[1].as_ptr()), (Lane::Bulk, batch.as_ptr()));
        let frame = Bytes::from(parts.concat());
        let got = decode(&frame).unwrap();
        assert_eq!(got.parts[0].as_ptr(), frame[parts[0].len()..].as_ptr());
        assert_eq!((got.key, got.parts), (3, vec![batch]));
    }

    #[test]
    fn cut_frame_and_newer_version_are_refused() {
        let mut bytes = head().with_request(Store { key: 3, parts: vec![Bytes::from_static(b"batch")] }).1.concat();
        for length in 0..bytes.len() {
            assert!(decode(&Bytes::copy_from_slice(&bytes[..length])).is_err(), "cut at {length}");
        }
        bytes[0] = VERSION + 1;
        assert!(decode(&bytes.into()).err().unwrap().contains("version"));
    }

    #[test]
    fn refusal_reads_as_the_answer_to_any_request() {
        let frame = Bytes::from(head().with_refusal(Problem::invalid("no")).1.concat());
        let rest = frame.slice(Head::decode(&frame).unwrap().1..);
        assert_eq!(decode_answer::<Store>(rest.into()), Ok(Err(Problem::invalid("no"))));
    }
}
