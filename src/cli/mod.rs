//! The command line.

mod baseline;
mod compare;
mod completions;
mod config;
mod dead_letters;
mod deduplicator;
mod demo;
mod doctor;
mod forget;
mod grow;
mod hook;
mod input;
mod mcp;
mod offline;
mod plan;
mod replay;
mod report;
mod schema;
mod send;
mod serve;
mod timeline;
mod trigger;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

use crate::config::{Config, Layers};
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
    /// For people, one JSON object on each line, or (from `report`) CSV
    #[arg(long, global = true, default_value = "text")]
    format: Output,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Demo(demo::Demo),
    Report(report::Report),
    Replay(replay::Replay),
    Plan(plan::Plan),
    Baseline(baseline::Baseline),
    Send(send::Send),
    DeadLetters(dead_letters::DeadLetters),
    Forget(forget::Forget),
    Grow(grow::Grow),
    Trigger(trigger::Trigger),
    Hook(hook::Hook),
    Mcp(mcp::Mcp),
    Schema(schema::Schema),
    Doctor(doctor::Doctor),
    Config(config::Show),
    Completions(completions::Completions),
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Text,
    Json,
    Csv,
}

/// The outputs that every command has.
#[derive(Debug, Clone, Copy, PartialEq)]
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

fn dispatch(Cli { command, config, format: output }: Cli) -> Result<()> {
    let has_csv = matches!(command, Command::Report(_));
    ensure!(output != Output::Csv || has_csv, "only `rotwatch report` has --format csv");
    let format = if output == Output::Json { Format::Json } else { Format::Text };
    let file = config.as_deref();
    // Bad settings mustn't fail the first three, and the last needs no model.
    match command {
        Command::Hook(hook) => {
            hook.run(file);
            Ok(())
        }
        Command::Completions(completions) => completions.run(Cli::command()),
        Command::Doctor(doctor) => doctor.run(prepare(file), format),
        Command::Config(show) => show.run(&Layers::read(file, variables())?, format),
        command => dispatch_with(prepare(file)?, command, format, output),
    }
}

fn dispatch_with(config: Config, command: Command, format: Format, output: Output) -> Result<()> {
    let is_daemon = matches!(command, Command::Serve(_) | Command::Demo(_));
    let _logs = (!is_daemon).then(|| Telemetry::start(&config.log, None)).transpose()?;
    match command {
        Command::Serve(serve) => serve.run(config),
        Command::Demo(demo) => demo.run(config, format),
        Command::Report(report) => report.run(&config, output),
        Command::Replay(replay) => replay.run(&config, format),
        Command::Plan(plan) => plan.run(&config, format),
        Command::Baseline(baseline) => baseline.run(&config, format),
        Command::DeadLetters(letters) => letters.run(&config, format),
        Command::Forget(forget) => forget.run(config, format),
        Command::Grow(grow) => grow.run(config, format),
        Command::Send(send) => send.run(config, format),
        Command::Trigger(trigger) => trigger.run(config, format),
        Command::Mcp(mcp) => mcp.run(&config),
        Command::Schema(schema) => schema.run(&config, format),
        Command::Hook(_) | Command::Completions(_) | Command::Doctor(_) | Command::Config(_) => {
            unreachable!("these load their own settings")
        }
    }
}

/// The settings, with the model that they name installed.
fn prepare(file: Option<&Path>) -> Result<Config> {
    let config = load(file)?;
    config.scoring.quality.embedding_model.as_deref().map_or(Ok(()), use_embeddings)?;
    Ok(config)
}

#[cfg(feature = "embeddings")]
use crate::runtime::embeddings::install as use_embeddings;

#[cfg(not(feature = "embeddings"))]
fn use_embeddings(_model: &str) -> Result<()> {
    anyhow::bail!("scoring.quality.embedding_model needs a build with `--features embeddings`")
}

fn load(file: Option<&Path>) -> Result<Config> {
    Config::load(file, variables())
}

fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// Doesn't wait at the end for a thread that is stuck on a server.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arguments of each `rotwatch` command under the heading of examples.
    fn examples(help: &str) -> Vec<Vec<&str>> {
        let lines = help.lines().skip_while(|line| !line.starts_with("Example")).skip(1);
        let commands =
            lines.filter_map(|line| line[line.rfind("rotwatch ")?..].split(['|', '>', ')', '"']).next());
        commands.map(|command| command.split_whitespace().collect()).collect()
    }

    #[test]
    fn every_help_has_an_example_of_its_own_command_that_parses() {
        let mut waiting = vec![(vec!["rotwatch".to_owned()], Cli::command())];
        while let Some((path, command)) = waiting.pop() {
            let words = path.iter().map(String::as_str).chain(["--help"]);
            let help = Cli::try_parse_from(words).err().unwrap().to_string();
            let examples = examples(&help);
            assert!(!examples.is_empty(), "{path:?} has no example");
            for example in examples {
                assert_eq!(example[..path.len()], path);
                Cli::try_parse_from(&example).unwrap_or_else(|error| panic!("{example:?}: {error}"));
            }
            let below =
                |inner: &clap::Command| ([&path[..], &[inner.get_name().into()]].concat(), inner.clone());
            waiting.extend(command.get_subcommands().map(below));
        }
    }
}
