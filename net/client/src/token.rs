//! The bearer token: a fixed one, or the latest in a file that something else keeps renewing.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::{Error, lock};

/// Far more than a hello can carry, so that a wrong path cannot fill the memory.
const FILE_BYTES: u64 = 64 << 10;

pub(crate) struct Token {
    file: Option<PathBuf>,
    last: Mutex<Option<String>>,
}

/// The token in `path`, without the white space around it.
pub fn read_token_file(path: &Path) -> Result<String, Error> {
    let unusable = |cause: String| Error::Options(format!("cannot use the token file {}: {cause}", path.display()));
    let text =
        std::fs::File::open(path).and_then(|file| std::io::read_to_string(std::io::Read::take(file, FILE_BYTES)));
    let text = text.map_err(|error| unusable(error.to_string()))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(unusable("it must hold one token of printable ASCII".to_owned()));
    }
    Ok(token.to_owned())
}

impl Token {
    pub fn new(fixed: Option<String>, file: Option<PathBuf>) -> Result<Token, Error> {
        if fixed.is_some() && file.is_some() {
            return Err(Error::Options("give a token or a token file, not both".to_owned()));
        }
        let first = file.as_deref().map(read_token_file).transpose()?;
        Ok(Token { file, last: Mutex::new(first.or(fixed)) })
    }

    /// A file that is just being replaced may be missing or empty, and then its last token is given.
    pub fn current(&self) -> Option<String> {
        let read = self.file.as_deref().and_then(|path| read_token_file(path).ok());
        let mut last = lock(&self.last);
        *last = read.or(last.take());
        last.clone()
    }
}
