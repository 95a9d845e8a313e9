//! A request's body: bounded in size, in time, and by the core's memory budget.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderMap;
use http::header::EXPECT;
use http_body_util::{BodyExt, Either};
use hyper::body::Body;
use weirline_broker::{BodySize, Broker, Reservation};
use weirline_io::{timeout, yield_if_needed};
use weirline_record::TenantId;

use crate::encoding::{Decoder, Encoding};
use crate::fault::{Fault, Kind};
use crate::settings::duration;

/// A body of up to this size is read outside the memory budget, so that acks never queue behind publishes.
const SMALL_BYTES: usize = 64 << 10;
/// Each step of this size gets `body_timeout_ms`. A pause is forgiven, but a trickle cannot hold memory for long.
const STEP_BYTES: usize = 256 << 10;
/// How long a refusal waits for a small body, to keep the connection usable.
const DISCARD_WAIT: Duration = Duration::from_millis(250);

/// A body of HTTP/1.1, or of HTTP/2.
pub(crate) type Incoming = Either<hyper::body::Incoming, crate::http2::Incoming>;

/// The most that a body may hold, and the setting that says so.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub bytes: usize,
    pub setting: &'static str,
    /// Whether even a small body is charged to the memory budget.
    pub always_reserve: bool,
}

impl Limit {
    /// `size` says what is known of the body.
    fn exceeded(self, size: &str) -> Fault {
        let Limit { bytes, setting, .. } = self;
        Fault::new(Kind::BodyTooLarge, format!("the body is {size}over the limit of {bytes} bytes ({setting})"))
    }
}

pub(crate) struct Upload {
    /// Known once the request is admitted.
    pub payer: Option<TenantId>,
    body: Incoming,
    timeout_ms: u64,
    ended: bool,
    /// Held until the request is answered.
    reservation: Option<Reservation>,
    /// How much of the body the reservation is for.
    covered_bytes: usize,
}

impl Upload {
    pub(crate) fn new(body: Incoming, timeout_ms: u64) -> Upload {
        Upload { payer: None, ended: body.is_end_stream(), body, timeout_ms, reservation: None, covered_bytes: 0 }
    }

    /// The limit holds both for the body as it is sent and for what it decodes to.
    pub(crate) async fn read(
        &mut self,
        broker: &Broker,
        limit: Limit,
        encoding: Option<Encoding>,
    ) -> Result<Bytes, Fault> {
        let declared = self.body.size_hint().exact().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let size = match (declared, encoding) {
            (Some(bytes), _) if bytes > limit.bytes => return Err(limit.exceeded(&format!("{bytes} bytes, "))),
            (Some(bytes), None) => BodySize::Exactly(bytes),
            _ => BodySize::AtMost(limit.bytes),
        };
        if declared.is_some_and(|bytes| bytes > SMALL_BYTES || limit.always_reserve && encoding.is_none()) {
            self.cover(broker, 1, size).await?;
        }
        let mut content = self.receive(broker, limit, declared, size).await?;
        if let Some(encoding) = encoding.filter(|_| !content.is_empty()) {
            content = self.decode(broker, limit, encoding, &content).await?;
        }
        if limit.always_reserve || content.len() > SMALL_BYTES {
            self.cover(broker, content.len(), BodySize::Exactly(content.len())).await?;
        }
        if let Some(reservation) = &mut self.reservation {
            reservation.shrink_to(content.len());
        }
        Ok(content)
    }

    async fn receive(
        &mut self,
        broker: &Broker,
        limit: Limit,
        declared: Option<usize>,
        size: BodySize,
    ) -> Result<Bytes, Fault> {
        let mut content = Vec::new();
        let mut step = self.next_step(0);
        while let Some(chunk) = self.next_chunk(step.0).await? {
            if content.is_empty() && Some(chunk.len()) == declared {
                self.ended = true;
                return Ok(chunk);
            }
            let length = content.len() + chunk.len();
            if length > limit.bytes {
                return Err(limit.exceeded(""));
            }
            if length > self.allowed_bytes() {
                self.cover(broker, length, size).await?;
                step = self.next_step(length);
            }
            let room = declared.map_or(length, |declared| declared.min(self.allowed_bytes()));
            content.reserve(room - content.len());
            content.extend_from_slice(&chunk);
            if length >= step.1 {
                step = self.next_step(length);
                yield_if_needed().await;
            }
        }
        Ok(content.into())
    }

    async fn decode(&mut self, broker: &Broker, limit: Limit, encoding: Encoding, sent: &[u8]) -> Result<Bytes, Fault> {
        let check =
            |length| if length > limit.bytes { Err(limit.exceeded("compressed, and decodes to ")) } else { Ok(()) };
        let (mut decoder, mut rest) = (Decoder::new(encoding)?, sent);
        while !rest.is_empty() {
            rest = decoder.step(rest)?;
            check(decoder.decoded_bytes())?;
            // No client can hold this step up, and taking the most keeps the decoders, with their windows, few.
            if decoder.decoded_bytes() > SMALL_BYTES {
                self.cover(broker, limit.bytes, BodySize::AtMost(limit.bytes)).await?;
            }
            yield_if_needed().await;
        }
        let content = decoder.finish()?;
        check(content.len()).map(|()| content.into())
    }

    /// Gives the body's memory back before the request is answered.
    pub(crate) fn release(&mut self) {
        self.reservation = None;
    }

    /// Ends the upload, and says whether the connection is fit for another request.
    pub(crate) async fn finish(mut self, headers: &HeaderMap) -> bool {
        let small = self.body.size_hint().exact().is_some_and(|bytes| bytes <= SMALL_BYTES as u64);
        if !self.ended && small && !headers.contains_key(EXPECT) {
            let deadline = Instant::now() + DISCARD_WAIT;
            while let Ok(Some(_)) = self.next_chunk(deadline).await {}
        }
        self.ended
    }

    /// A deadline, and the length to reach by then.
    fn next_step(&self, length: usize) -> (Instant, usize) {
        (Instant::now() + duration(self.timeout_ms), length + STEP_BYTES)
    }

    /// How much of the body may be in memory.
    fn allowed_bytes(&self) -> usize {
        if self.reservation.is_some() { self.covered_bytes } else { SMALL_BYTES }
    }

    async fn cover(&mut self, broker: &Broker, bytes: usize, size: BodySize) -> Result<(), Fault> {
        if bytes <= self.covered_bytes {
            return Ok(());
        }
        let reservation = self.reservation.get_or_insert_with(|| broker.publisher().memory(self.payer));
        self.covered_bytes =
            timeout(duration(self.timeout_ms), reservation.cover(bytes, size)).await.ok_or_else(|| {
                let detail =
                    format!("no memory came free for the body in {} ms (http.body_timeout_ms)", self.timeout_ms);
                Fault::new(Kind::Overloaded, detail)
            })?;
        Ok(())
    }

    async fn next_chunk(&mut self, deadline: Instant) -> Result<Option<Bytes>, Fault> {
        while !self.ended {
            let frame = timeout(deadline.saturating_duration_since(Instant::now()), self.body.frame()).await;
            match frame.ok_or_else(|| self.too_slow())? {
                Some(Ok(frame)) if frame.is_data() => return Ok(frame.into_data().ok()),
                Some(Ok(_trailers)) => {}
                Some(Err(error)) => {
                    let cause = error.source().unwrap_or(&*error);
                    return Err(Fault::new(Kind::MalformedRequest, format!("the body is broken: {cause}")));
                }
                None => self.ended = true,
            }
        }
        Ok(None)
    }

    fn too_slow(&self) -> Fault {
        let (step, ms) = (STEP_BYTES >> 10, self.timeout_ms);
        Fault::new(
            Kind::RequestTimeout,
            format!("the body came slower than {step} KiB in {ms} ms (http.body_timeout_ms)"),
        )
    }
}
