//! The frames that arrive on one stream. A frame that has begun must keep coming, because memory is held for it.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use weirline_io::{ALIGNED_ENTRY_BYTES, Buffer, timeout};
use weirline_transport::{RecvStream, StreamError};
use weirline_wire::{CONTROL_BYTES, ClientFrame, Code, Failure, FrameReader, Header, ReadError};

use crate::Settings;

/// What a frame must grow by in each `body_timeout_ms`.
const PROGRESS_BYTES: usize = 128 * 1024;

pub(crate) struct Frames {
    reader: FrameReader<RecvStream>,
    body_timeout: Duration,
}

impl Frames {
    pub fn new(stream: RecvStream, settings: &Settings) -> Frames {
        Frames { reader: FrameReader::new(stream), body_timeout: Duration::from_millis(settings.body_timeout_ms) }
    }

    /// The next frame's header; `None` once the client has finished the stream.
    pub async fn header(&mut self) -> Result<Option<Header>, Failure> {
        self.reader.header().await.map_err(failure)
    }

    /// The frame that `header` starts. The caller has checked its length.
    pub async fn frame(&mut self, header: Header) -> Result<ClientFrame, Failure> {
        Ok(ClientFrame::decode(header.kind, self.body(header).await?)?)
    }

    pub async fn body(&mut self, header: Header) -> Result<Bytes, Failure> {
        self.fill(header, header.length).await?;
        self.reader.body(header).await.map_err(failure)
    }

    /// The same for a publish. A large batch is read into the buffer that the disk, the readers and the peers share.
    pub async fn publish(&mut self, header: Header) -> Result<ClientFrame, Failure> {
        const FIELDS_BYTES: usize = ClientFrame::PUBLISH_FIELDS_BYTES;
        if header.length < FIELDS_BYTES + ALIGNED_ENTRY_BYTES {
            return self.frame(header).await;
        }
        let start = Header { length: self.reader.body_progress().max(FIELDS_BYTES), ..header };
        let mut frame = self.frame(start).await?;
        if let ClientFrame::Publish { batch, .. } = &mut frame {
            let mut buffer = Buffer::with_capacity(header.length - FIELDS_BYTES);
            buffer.extend_from_slice(batch);
            let (left, mut arrived) = (Cell::new(header.length - start.length), start.length);
            let mut put = |bytes: &[u8]| buffer.extend_from_slice(bytes);
            while timeout(self.body_timeout, self.reader.pass(&left, &mut put))
                .await
                .transpose()
                .map_err(failure)?
                .is_none()
            {
                check_progress(&mut arrived, header.length - left.get(), header)?;
            }
            *batch = buffer.freeze();
        }
        Ok(frame)
    }

    /// Reads the first `bytes` of that frame.
    pub async fn fill(&mut self, header: Header, bytes: usize) -> Result<(), Failure> {
        let mut arrived = self.reader.body_progress();
        while timeout(self.body_timeout, self.reader.fill(bytes)).await.transpose().map_err(failure)?.is_none() {
            check_progress(&mut arrived, self.reader.body_progress(), header)?;
        }
        Ok(())
    }

    /// As [`Frames::frame`], for any kind but a publish, with the length checked here.
    pub async fn control(&mut self, header: Header) -> Result<ClientFrame, Failure> {
        self.frame(header.within(CONTROL_BYTES, "a frame that is no publish")?).await
    }
}

fn check_progress(before: &mut usize, arrived: usize, header: Header) -> Result<(), Failure> {
    if arrived - std::mem::replace(before, arrived) < PROGRESS_BYTES {
        let detail = format!("a frame stalled at {arrived} of {} bytes (quic.body_timeout_ms)", header.length);
        return Err(Failure::new(Code::TooSlow, detail));
    }
    Ok(())
}

fn failure(error: ReadError<StreamError>) -> Failure {
    match error {
        ReadError::Wire(error) => error.into(),
        ReadError::Source(error) => Failure::new(Code::Unavailable, format!("the stream broke: {error}")),
    }
}

pub(crate) fn out_of_place(kind: u8, rule: &str) -> Failure {
    Failure::new(Code::BadFrame, format!("a frame of kind {kind} is out of place: {rule}"))
}
