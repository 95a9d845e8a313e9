//! Asks a person before something is lost for good.

use std::io::{self, IsTerminal};

use anyhow::{Context, ensure};

use crate::output;

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first, even on a terminal
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// On a terminal, asks if `loss` finds something to lose. A script is never asked.
    pub fn obtain(&self, loss: impl FnOnce() -> anyhow::Result<Option<String>>) -> anyhow::Result<()> {
        self.obtain_for("Delete it?", loss)
    }

    pub fn obtain_for(
        &self,
        question: &str,
        loss: impl FnOnce() -> anyhow::Result<Option<String>>,
    ) -> anyhow::Result<()> {
        if self.yes || !io::stdin().is_terminal() {
            return Ok(());
        }
        loss()?.map_or(Ok(()), |loss| ask(&format!("{loss}. {question} Type yes to go on:")))
    }
}

pub fn ask(question: &str) -> anyhow::Result<()> {
    output::note(question);
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    ensure!(["yes", "y"].iter().any(|word| answer.trim().eq_ignore_ascii_case(word)), "nothing was changed");
    Ok(())
}
