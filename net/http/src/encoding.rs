//! Compressed request bodies. They are decoded in short steps, so that the caller can stop at its limit and yield.

use std::io::{self, Write};

use flate2::write::MultiGzDecoder;
use http::HeaderMap;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use weirline_broker::{Code, Problem};
use zstd::stream::raw::{self, DParameter};
use zstd::stream::zio;

use crate::fault::{Fault, Kind, excerpt};

/// The most input that one step takes. A step gives at most one block of output, 128 KiB.
const STEP_BYTES: usize = 16 << 10;
/// A window of 32 MiB, which is the largest batch that can be allowed.
const WINDOW_LOG: u32 = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Gzip,
    Zstd,
}

impl Encoding {
    /// `None` for a body that is sent as it is.
    pub(crate) fn of(headers: &HeaderMap) -> Result<Option<Encoding>, Fault> {
        let lists = headers.get_all(CONTENT_ENCODING).iter().map(|list| list.as_bytes());
        let names = lists.flat_map(|list| list.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii);
        let mut names = names.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity"));
        let Some(name) = names.next() else { return Ok(None) };
        let detail = match (name.to_ascii_lowercase().as_slice(), names.next()) {
            (b"gzip" | b"x-gzip", None) => return Ok(Some(Encoding::Gzip)),
            (b"zstd", None) => return Ok(Some(Encoding::Zstd)),
            (_, None) => format!("Content-Encoding {} is not supported; use gzip, zstd or none", excerpt(name)),
            (_, Some(_)) => "Content-Encoding names several encodings; use one of gzip and zstd, or none".to_owned(),
        };
        Err(Fault::from(Problem::new(Code::MediaType, detail)).with_header(ACCEPT_ENCODING, "gzip, zstd"))
    }

    fn broken(self, cause: io::Error) -> Fault {
        let name = if self == Encoding::Gzip { "gzip" } else { "zstd" };
        Fault::new(Kind::MalformedRequest, format!("the body cannot be decoded as {name} (Content-Encoding): {cause}"))
    }
}

pub(crate) enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Zstd(zio::Writer<Vec<u8>, raw::Decoder<'static>>),
}

impl Decoder {
    pub(crate) fn new(encoding: Encoding) -> Result<Decoder, Fault> {
        if encoding == Encoding::Gzip {
            return Ok(Decoder::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))));
        }
        let mut decoder = raw::Decoder::new().map_err(|cause| encoding.broken(cause))?;
        decoder.set_parameter(DParameter::WindowLogMax(WINDOW_LOG)).map_err(|cause| encoding.broken(cause))?;
        Ok(Decoder::Zstd(zio::Writer::new(Vec::new(), decoder)))
    }

    /// Decodes the start of `input`, which must not be empty, and gives the rest.
    pub(crate) fn step<'a>(&mut self, input: &'a [u8]) -> Result<&'a [u8], Fault> {
        let start = &input[..input.len().min(STEP_BYTES)];
        let (encoding, taken) = match self {
            Decoder::Gzip(decoder) => (Encoding::Gzip, decoder.write(start)),
            Decoder::Zstd(decoder) => (Encoding::Zstd, decoder.write(start)),
        };
        match taken.map_err(|cause| encoding.broken(cause))? {
            0 => Err(encoding.broken(io::Error::other("bytes follow its end"))),
            taken => Ok(&input[taken..]),
        }
    }

    pub(crate) fn decoded_bytes(&self) -> usize {
        match self {
            Decoder::Gzip(decoder) => decoder.get_ref().len(),
            Decoder::Zstd(decoder) => decoder.writer().len(),
        }
    }

    /// Refuses input that was cut short, or whose checksum is wrong.
    pub(crate) fn finish(self) -> Result<Vec<u8>, Fault> {
        match self {
            Decoder::Gzip(decoder) => decoder.finish().map_err(|cause| Encoding::Gzip.broken(cause)),
            Decoder::Zstd(mut decoder) => {
                decoder.finish().map_err(|cause| Encoding::Zstd.broken(cause))?;
                Ok(decoder.into_inner().0)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(encoding: Encoding, content: &[u8]) -> Vec<u8> {
        if encoding == Encoding::Zstd {
            return zstd::encode_all(content, 1).unwrap();
        }
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap()
    }

    fn decoded(encoding: Encoding, mut input: &[u8]) -> Result<Vec<u8>, Fault> {
        let mut decoder = Decoder::new(encoding)?;
        while !input.is_empty() {
            let before = decoder.decoded_bytes();
            input = decoder.step(input)?;
            assert!(decoder.decoded_bytes() - before <= 256 << 10, "one step gave too much");
        }
        decoder.finish()
    }

    #[test]
    fn input_that_expands_a_thousandfold_is_decoded_in_short_steps_and_its_parts_are_joined() {
        for encoding in [Encoding::Gzip, Encoding::Zstd] {
            let input = [encoded(encoding, &[b'a'; 1 << 20]), encoded(encoding, b"end")].concat();
            assert!(decoded(encoding, &input).unwrap() == [&[b'a'; 1 << 20][..], b"end"].concat());
        }
    }

    #[test]
    fn input_that_is_cut_short_or_runs_on_is_refused() {
        for encoding in [Encoding::Gzip, Encoding::Zstd] {
            let whole = encoded(encoding, b"an event's data, which must never be stored in part");
            for length in 1..whole.len() {
                assert!(decoded(encoding, &whole[..length]).is_err(), "{encoding:?} cut to {length}");
            }
            for more in [&b"\n"[..], b"and a good deal more than that"] {
                assert!(decoded(encoding, &[&whole, more].concat()).is_err(), "{encoding:?} with {more:?}");
            }
        }
    }
}
