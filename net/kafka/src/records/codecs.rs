//! Kafka's four codecs, each with a bound on its output.

use std::io::{self, Read};

use kafka_protocol::ResponseError;

use crate::errors::Refusal;

/// Begins the framing that Java's snappy library adds. Two versions of four bytes follow, and then the blocks.
const XERIAL: &[u8] = b"\x82SNAPPY\0";

/// One core's. Its buffer is reused, so it holds at most what one batch may have.
#[derive(Default)]
pub(super) struct Codecs {
    plain: Vec<u8>,
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Codecs {
    /// `codec` is Kafka's number for it.
    pub fn open<'a>(&'a mut self, codec: u16, bytes: &'a [u8], limit: usize) -> Result<&'a [u8], Refusal> {
        let plain = &mut self.plain;
        plain.clear();
        let (name, fits) = match codec {
            0 => return Ok(bytes),
            1 => ("gzip", read_within(flate2::bufread::MultiGzDecoder::new(bytes), plain, limit)),
            2 => ("snappy", snappy(bytes, plain, limit)),
            3 => ("lz4", read_within(lz4_flex::frame::FrameDecoder::new(bytes), plain, limit)),
            4 => ("zstd", zstd(self.zstd.get_or_insert_default(), bytes, plain, limit)),
            _ => {
                return Err(Refusal::new(
                    ResponseError::UnsupportedCompressionType,
                    format!("there is no codec {codec}"),
                ));
            }
        };
        match fits {
            Ok(true) => Ok(plain),
            Ok(false) => Err(Refusal::new(
                ResponseError::MessageTooLarge,
                format!("the batch has over {limit} bytes once it is decompressed (limits.batch_bytes)"),
            )),
            Err(error) => {
                Err(Refusal::new(ResponseError::InvalidRecord, format!("the batch is not valid {name}: {error}")))
            }
        }
    }
}

/// This and the next two say whether the output fits `limit`.
fn read_within(decoder: impl Read, plain: &mut Vec<u8>, limit: usize) -> io::Result<bool> {
    Ok(decoder.take(limit as u64 + 1).read_to_end(plain)? <= limit)
}

fn snappy(bytes: &[u8], plain: &mut Vec<u8>, limit: usize) -> io::Result<bool> {
    let mut append = |block: &[u8]| {
        let (at, length) = (plain.len(), snap::raw::decompress_len(block)?);
        if at + length > limit {
            return Ok(false);
        }
        // Three bytes give at most 64, so a length that is only claimed costs nothing.
        if length / 22 > block.len() {
            return Err(io::Error::other("a block is too short for its length"));
        }
        plain.resize(at + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[at..])?;
        io::Result::Ok(true)
    };
    let Some(mut rest) = bytes.strip_prefix(XERIAL).and_then(|rest| rest.get(8..)) else { return append(bytes) };
    while !rest.is_empty() {
        let block = rest
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
        let (block, after) = block.ok_or(io::ErrorKind::UnexpectedEof)?;
        if !append(block)? {
            return Ok(false);
        }
        rest = after;
    }
    Ok(true)
}

/// In one call, which unlike a stream needs no window of the size that the frame asks for.
fn zstd(
    context: &mut zstd::bulk::Decompressor<'_>,
    bytes: &[u8],
    plain: &mut Vec<u8>,
    limit: usize,
) -> io::Result<bool> {
    plain.reserve_exact(limit);
    match context.decompress_to_buffer(bytes, plain) {
        Err(error) if error.to_string().contains("buffer is too small") => Ok(false),
        length => Ok(length? <= limit),
    }
}
