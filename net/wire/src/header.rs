//! The eight bytes that start every frame, and why a frame is refused.

use crate::{Code, Failure};

/// The protocol version that this build speaks.
pub const VERSION: u8 = 1;

/// A frame's kind and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: u8,
    /// The bytes that follow the header.
    pub length: usize,
}

impl Header {
    pub const BYTES: usize = 8;

    pub fn decode(bytes: [u8; Header::BYTES]) -> Result<Header, WireError> {
        let [version, kind, reserved_low, reserved_high, length @ ..] = bytes;
        if version != VERSION {
            return Err(WireError::Version(version));
        }
        if [reserved_low, reserved_high] != [0, 0] {
            return Err(WireError::Malformed("the header's reserved bytes are not zero".to_owned()));
        }
        Ok(Header { kind, length: u32::from_le_bytes(length) as usize })
    }

    /// # Panics
    /// If the length has reached 4 GiB, which no limit allows.
    pub fn encode(self) -> [u8; Header::BYTES] {
        let [a, b, c, d] = u32::try_from(self.length).expect("a frame is smaller than 4 GiB").to_le_bytes();
        [VERSION, self.kind, 0, 0, a, b, c, d]
    }

    /// Refuses a frame that is longer than `limit`, before any memory is given to it.
    pub fn within(self, limit: usize, name: &'static str) -> Result<Header, WireError> {
        if self.length > limit { Err(WireError::TooLarge { length: self.length, limit, name }) } else { Ok(self) }
    }
}

/// Why bytes are not a frame.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("protocol version {0} is not supported; this build speaks version {VERSION}")]
    Version(u8),
    #[error("frame kind {0} is unknown")]
    Kind(u8),
    #[error("the frame has {length} bytes, over the limit of {limit} ({name})")]
    TooLarge { length: usize, limit: usize, name: &'static str },
    #[error("the frame is damaged: {0}")]
    Malformed(String),
}

impl From<WireError> for Failure {
    fn from(error: WireError) -> Failure {
        let code = match error {
            WireError::Version(_) => Code::UnsupportedVersion,
            WireError::TooLarge { .. } => Code::TooLarge,
            WireError::Kind(_) | WireError::Malformed(_) => Code::BadFrame,
        };
        Failure::new(code, error.to_string())
    }
}
