//! The frames that arrive on one stream. A frame that has begun must keep coming, because memory is held for it.

use std::time::Duration;

use bytes::Bytes;
use quinn::RecvStream;
use weirline_io::timeout;
use weirline_wire::{CONTROL_BYTES, ClientFrame, Code, Failure, FrameReader, Header, ReadError, Source};

use crate::Settings;

/// What a frame must grow by in each `body_timeout_ms`.
const PROGRESS_BYTES: usize = 128 * 1024;

struct Chunks(RecvStream);

impl Source for Chunks {
    type Error = quinn::ReadError;

    fn read(&mut self, chunks: &mut [Bytes]) -> impl Future<Output = Result<Option<usize>, Self::Error>> {
        self.0.read_chunks(chunks)
    }
}

pub(crate) struct Frames {
    reader: FrameReader<Chunks>,
    body_timeout: Duration,
}

impl Frames {
    pub fn new(stream: RecvStream, settings: &Settings) -> Frames {
        Frames {
            reader: FrameReader::new(Chunks(stream)),
            body_timeout: Duration::from_millis(settings.body_timeout_ms),
        }
    }

    /// The next frame's header; `None` once the client has finished the stream.
    pub async fn header(&mut self) -> Result<Option<Header>, Failure> {
        self.reader.header().await.map_err(failure)
    }

    /// The frame that `header` starts. The caller has checked its length.
    pub async fn frame(&mut self, header: Header) -> Result<ClientFrame, Failure> {
        self.fill(header, header.length).await?;
        Ok(ClientFrame::decode(header.kind, self.reader.body(header).await.map_err(failure)?)?)
    }

    /// Reads the first `bytes` of that frame.
    pub async fn fill(&mut self, header: Header, bytes: usize) -> Result<(), Failure> {
        let mut arrived = self.reader.body_progress();
        loop {
            if let Some(filled) = timeout(self.body_timeout, self.reader.fill(bytes)).await {
                return filled.map_err(failure);
            }
            let before = std::mem::replace(&mut arrived, self.reader.body_progress());
            if arrived - before < PROGRESS_BYTES {
                let detail = format!("a frame stalled at {arrived} of {} bytes (quic.body_timeout_ms)", header.length);
                return Err(Failure::new(Code::TooSlow, detail));
            }
        }
    }

    /// As [`Frames::frame`], for any kind but a publish, with the length checked here.
    pub async fn control(&mut self, header: Header) -> Result<ClientFrame, Failure> {
        self.frame(header.within(CONTROL_BYTES, "a frame that is no publish")?).await
    }
}

fn failure(error: ReadError<quinn::ReadError>) -> Failure {
    match error {
        ReadError::Wire(error) => error.into(),
        ReadError::Source(error) => Failure::new(Code::Unavailable, format!("the stream broke: {error}")),
    }
}

pub(crate) fn out_of_place(kind: u8, rule: &str) -> Failure {
    Failure::new(Code::BadFrame, format!("a frame of kind {kind} is out of place: {rule}"))
}
