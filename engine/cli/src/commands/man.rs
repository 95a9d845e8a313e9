//! `weirline man`: a manual page for each command, made from the same text as `--help`.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to write weirline.1 and the page of each command; made if it is missing
    directory: PathBuf,
}

pub fn run(Arguments { directory }: Arguments) -> anyhow::Result<()> {
    std::fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(crate::Arguments::command(), &directory))
        .with_context(|| format!("cannot write the pages to {}", directory.display()))
}
