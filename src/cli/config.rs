use std::io::{Write, stdout};

use anyhow::Result;

use super::Format;
use crate::config::Layers;
use crate::formats::codec::json;

/// Print the settings in force, as TOML that loads again. Secrets are hidden
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rotwatch config --config rotwatch.toml\n  rotwatch config --format json"
)]
pub struct Show;

impl Show {
    pub fn run(self, layers: &Layers, format: Format) -> Result<()> {
        let settings = layers.shown()?;
        Ok(match format {
            Format::Text => write!(stdout(), "{settings}"),
            Format::Json => writeln!(stdout(), "{}", json::print(&settings)),
        }?)
    }
}
