use std::io::{Write, stdout};

use anyhow::Result;

use super::Format;
use crate::config::Config;
use crate::store::Ddl;

/// Print the SQL that makes the ClickHouse database. `serve` runs it by itself
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rotwatch schema | clickhouse-client\n  rotwatch schema --cluster main")]
pub struct Schema {
    /// Sets clickhouse.cluster, for replicated engines (untested)
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

impl Schema {
    pub fn run(self, config: &Config, format: Format) -> Result<()> {
        let mut settings = config.clickhouse.clone();
        settings.cluster = self.cluster.or(settings.cluster);
        for statement in Ddl::new(&settings).script(config.history) {
            match format {
                Format::Text => writeln!(stdout(), "{statement};\n")?,
                Format::Json => writeln!(stdout(), "{}", serde_json::json!({ "statement": statement }))?,
            }
        }
        Ok(())
    }
}
