//! An encoded answer. Large runs of records stay in their own buffers, and are not copied into it.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ResponseHeader;
use kafka_protocol::protocol::buf::ByteBufMut;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use weirline_broker::Reservation;

use crate::errors::Close;

pub(crate) struct Answer {
    /// The frame, in order. None is empty.
    pub parts: VecDeque<Bytes>,
    /// Held until the socket has taken all of it.
    pub memory: Option<Reservation>,
}

impl Answer {
    /// `carried` are the buffers within `response` that are to stay apart, in their order there.
    pub fn encode<R: Encodable + HeaderVersion>(
        correlation_id: i32,
        version: i16,
        response: &R,
        carried: VecDeque<Bytes>,
    ) -> Result<Answer, Close> {
        let mut out = Parts { own: vec![0; 4], carried, cuts: Vec::new() };
        let header = ResponseHeader::default().with_correlation_id(correlation_id);
        header.encode(&mut out, R::header_version(version)).and_then(|()| response.encode(&mut out, version)).map_err(
            |error| {
                tracing::error!(%error, version, response = std::any::type_name::<R>(), "an answer cannot be encoded");
                Close::Quietly
            },
        )?;
        let length = out.own.len() - 4 + out.cuts.iter().map(|(_, part)| part.len()).sum::<usize>();
        out.own[..4].copy_from_slice(&(length as u32).to_be_bytes());
        let (own, mut parts, mut done) = (Bytes::from(out.own), VecDeque::new(), 0);
        for (at, part) in out.cuts {
            parts.extend([own.slice(done..at), part]);
            done = at;
        }
        parts.push_back(own.slice(done..));
        parts.retain(|part| !part.is_empty());
        Ok(Answer { parts, memory: None })
    }

    /// A frame with no header, as version 0 of SASL has them.
    pub fn bare(body: &[u8]) -> Answer {
        Answer { parts: [[&(body.len() as u32).to_be_bytes(), body].concat().into()].into(), memory: None }
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }
}

struct Parts {
    own: Vec<u8>,
    carried: VecDeque<Bytes>,
    /// The carried buffers that have been met, each with its place in `own`.
    cuts: Vec<(usize, Bytes)>,
}

#[allow(unsafe_code)]
// SAFETY: the three required methods are those of the vector.
unsafe impl BufMut for Parts {
    fn remaining_mut(&self) -> usize {
        self.own.remaining_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has initialised that much of the chunk, which is the vector's.
        unsafe { self.own.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.own.chunk_mut()
    }

    fn put_slice(&mut self, slice: &[u8]) {
        match self.carried.pop_front_if(|next| std::ptr::eq(&next[..], slice)) {
            Some(carried) => self.cuts.push((self.own.len(), carried)),
            None => self.own.extend_from_slice(slice),
        }
    }
}

impl ByteBufMut for Parts {
    fn offset(&self) -> usize {
        self.own.len()
    }

    fn seek(&mut self, offset: usize) {
        self.own.resize(offset, 0);
    }

    fn range(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.own[range]
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FetchResponse;
    use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};

    use super::*;

    #[test]
    fn carried_records_are_not_copied_and_the_frame_is_the_same() {
        let records = [Bytes::from(vec![1; 5000]), Bytes::from(vec![2; 7000])];
        let partitions = records.iter().map(|records| PartitionData::default().with_records(Some(records.clone())));
        let topic = FetchableTopicResponse::default().with_partitions(partitions.collect());
        let response = FetchResponse::default().with_responses(vec![topic]);
        for version in [4, 12] {
            let parts = |carried| Vec::from(Answer::encode(7, version, &response, carried).unwrap().parts);
            let (apart, joined) = (parts(records.clone().into()), parts(VecDeque::new()));
            assert_eq!([apart[1].as_ptr(), apart[3].as_ptr()], records.each_ref().map(|records| records.as_ptr()));
            assert_eq!((apart.concat(), joined.len()), (joined.concat(), 1));
        }
    }
}
