//! The `lowbit fanout` subcommands.

mod common;
mod embed;
mod export;
mod run;
mod search;
#[cfg(feature = "train")]
mod train;

use clap::Subcommand;

use crate::Result;
use crate::cli::Report;

#[derive(Subcommand)]
pub enum FanoutCommand {
    /// Index a corpus, train a model on it, and compare the model with nearest-neighbor search and MMR
    #[cfg(feature = "train")]
    Train(train::TrainCommand),
    /// Retrieve documents that cover the different meanings of a query
    Search(search::SearchCommand),
    /// Embed texts as vectors
    Embed(embed::EmbedCommand),
    /// Expand query vectors into search directions
    Run(run::RunCommand),
    /// Convert a training checkpoint to a B1FO file
    Export(export::ExportCommand),
}

impl FanoutCommand {
    pub fn run(self) -> Result<Report> {
        match self {
            #[cfg(feature = "train")]
            Self::Train(command) => command.run(),
            Self::Search(command) => command.run(),
            Self::Embed(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Export(command) => command.run(),
        }
    }
}
