//! The command line.

mod baseline;
mod compare;
mod dead_letters;
mod demo;
mod hook;
mod input;
mod mcp;
mod offline;
mod plan;
mod replay;
mod schema;
mod send;
mod serve;
mod timeline;
mod trigger;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

use crate::config::Config;
use crate::observe::Telemetry;

/// Watches the context health of a fleet of LLM agents
#[derive(Parser)]
#[command(version, after_help = "Example:\n  rotwatch demo")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings. ROTWATCH_* variables and flags override it
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For people, or one JSON object on each line
    #[arg(long, global = true, default_value = "text")]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Demo(demo::Demo),
    Replay(replay::Replay),
    Plan(plan::Plan),
    Baseline(baseline::Baseline),
    Send(send::Send),
    DeadLetters(dead_letters::DeadLetters),
    Trigger(trigger::Trigger),
    Hook(hook::Hook),
    Mcp(mcp::Mcp),
    Schema(schema::Schema),
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Runs the `rotwatch` command with this process's arguments.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if hook::is_meant(Cli::command()) => {
            _ = error.print();
            return ExitCode::SUCCESS;
        }
        Err(error) => error.exit(),
    };
    match dispatch(cli) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let lines = Vec::from_iter(format!("{error:#}").lines().map(timeline::printable));
            eprintln!("rotwatch: {}", lines.join("\n"));
            ExitCode::FAILURE
        }
    }
}

fn dispatch(Cli { command, config, format }: Cli) -> Result<()> {
    if let Command::Hook(hook) = command {
        hook.run(config.as_deref());
        return Ok(());
    }
    let config = load(config.as_deref())?;
    config.scoring.quality.embedding_model.as_deref().map_or(Ok(()), use_embeddings)?;
    let is_daemon = matches!(command, Command::Serve(_) | Command::Demo(_));
    let _logs = (!is_daemon).then(|| Telemetry::start(&config.log, None)).transpose()?;
    match command {
        Command::Serve(serve) => serve.run(config),
        Command::Demo(demo) => demo.run(config, format),
        Command::Replay(replay) => replay.run(&config, format),
        Command::Plan(plan) => plan.run(&config, format),
        Command::Baseline(baseline) => baseline.run(&config, format),
        Command::DeadLetters(letters) => letters.run(&config, format),
        Command::Send(send) => send.run(config, format),
        Command::Trigger(trigger) => trigger.run(config, format),
        Command::Hook(_) => unreachable!("the hook loads its own settings, so that bad ones can't fail it"),
        Command::Mcp(mcp) => mcp.run(&config),
        Command::Schema(schema) => schema.run(&config, format),
    }
}

#[cfg(feature = "embeddings")]
use crate::embeddings::install as use_embeddings;

#[cfg(not(feature = "embeddings"))]
fn use_embeddings(_model: &str) -> Result<()> {
    anyhow::bail!("scoring.quality.embedding_model needs a build with `--features embeddings`")
}

fn load(file: Option<&Path>) -> Result<Config> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Config::load(file, variables)
}

/// Doesn't wait at the end for a thread that is stuck on a server.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
