//! Compressing a block's data where that pays, and opening it again within its stated size.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use zstd::zstd_safe::CParameter;

/// Less data than this gains too little for the work.
const LEAST_BYTES: usize = 512;
/// The most that compressed data may open to, even for a lone event.
pub(crate) const MOST_BYTES: usize = 64 << 20;
/// After a block that did not shrink, so much data goes untried. It doubles with each further one.
const FIRST_PAUSE_BYTES: usize = 64 << 10;
const LONGEST_PAUSE_BYTES: usize = 32 << 20;
const ZSTD_LEVEL: i32 = 1;

/// How a block's data is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    None = 0,
    /// The fastest.
    #[default]
    Lz4 = 1,
    /// The smallest.
    Zstd = 2,
}

impl Compression {
    pub const ALL: [Compression; 3] = [Compression::None, Compression::Lz4, Compression::Zstd];

    pub fn name(self) -> &'static str {
        ["none", "lz4", "zstd"][self as usize]
    }

    fn compress(self, plain: &[u8]) -> Option<Vec<u8>> {
        match self {
            Compression::None => None,
            Compression::Lz4 => Some(lz4_flex::block::compress(plain)),
            Compression::Zstd => ZSTD_COMPRESSOR.with_borrow_mut(|zstd| {
                zstd.set_parameter(CParameter::CompressionLevel(ZSTD_LEVEL)).and_then(|()| zstd.compress(plain)).ok()
            }),
        }
    }

    /// `None` unless `stored` is compressed data of exactly `plain_bytes`. No more than that is ever written.
    pub(crate) fn open(self, stored: &[u8], plain_bytes: usize) -> Option<Vec<u8>> {
        let plain = match self {
            Compression::None => stored.to_vec(),
            Compression::Lz4 => lz4_flex::block::decompress(stored, plain_bytes).ok()?,
            Compression::Zstd => ZSTD_DECOMPRESSOR.with_borrow_mut(|zstd| {
                let mut plain = Vec::with_capacity(plain_bytes);
                zstd.decompress_to_buffer(stored, &mut plain).ok()?;
                Some(plain)
            })?,
        };
        (plain.len() == plain_bytes).then_some(plain)
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Compression, &'static str> {
        Compression::ALL.into_iter().find(|known| known.name() == name).ok_or("compression is none, lz4 or zstd")
    }
}

thread_local! {
    // Too large to have for each batch.
    static ZSTD_COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    static ZSTD_DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// Compresses the blocks of one producer, and stops trying for a while when they do not shrink. Clones share that.
#[derive(Clone, Debug)]
pub struct Compressor(Arc<Effort>);

#[derive(Debug)]
struct Effort {
    compression: Compression,
    pause_bytes: AtomicUsize,
    left_of_pause: AtomicUsize,
    tried_bytes: AtomicUsize,
}

impl Compressor {
    pub fn new(compression: Compression) -> Compressor {
        let (pause_bytes, left_of_pause, tried_bytes) = Default::default();
        Compressor(Arc::new(Effort { compression, pause_bytes, left_of_pause, tried_bytes }))
    }

    /// The data that has been put through the codec, whether or not it shrank.
    pub fn tried_bytes(&self) -> usize {
        self.0.tried_bytes.load(Relaxed)
    }

    /// Compresses the end of `bytes`, from `start`, if that saves an eighth. Says how it is stored now.
    pub(crate) fn shrink(&self, bytes: &mut Vec<u8>, start: usize) -> Compression {
        let Effort { compression, pause_bytes, left_of_pause, tried_bytes } = &*self.0;
        let length = bytes.len() - start;
        if *compression == Compression::None || !(LEAST_BYTES..=MOST_BYTES).contains(&length) {
            return Compression::None;
        }
        if let Some(left) = left_of_pause.load(Relaxed).checked_sub(length) {
            left_of_pause.store(left, Relaxed);
            return Compression::None;
        }
        tried_bytes.fetch_add(length, Relaxed);
        let smaller = compression.compress(&bytes[start..]).filter(|smaller| smaller.len() <= length - length / 8);
        let pays = smaller.is_some();
        if let Some(smaller) = smaller {
            bytes.truncate(start);
            bytes.extend_from_slice(&smaller);
        }
        let pause =
            if pays { 0 } else { (pause_bytes.load(Relaxed) * 2).clamp(FIRST_PAUSE_BYTES, LONGEST_PAUSE_BYTES) };
        pause_bytes.store(pause, Relaxed);
        left_of_pause.store(pause, Relaxed);
        if pays { *compression } else { Compression::None }
    }
}
