//! A command that gets the report on standard input. No shell is involved, and no argument varies.

use std::io::{self, Seek, Write};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::delivery::{Call, Failure, Outcome};

pub struct Program {
    name: String,
    arguments: Vec<String>,
    timeout: Duration,
}

impl Program {
    /// Fails now if the program is missing, not when an agent first needs it.
    pub fn new(words: &[String], timeout: Duration) -> Result<Self> {
        let (name, arguments) = words.split_first().context("a command can't be empty")?;
        which::which(name).ok().with_context(|| {
            format!("{name:?} isn't a program that can be run; no shell is used, so give each argument as its own word")
        })?;
        Ok(Self { name: name.clone(), arguments: arguments.to_vec(), timeout })
    }

    /// A command isn't tried again: nothing says that it is safe to repeat.
    pub async fn call(&self, call: &Call) -> Outcome {
        let failure = |what: String, doubtful| Failure {
            cause: format!("{} {what}", self.name),
            transient: false,
            doubtful,
        };
        let mut child = self.spawn(call).map_err(|error| failure(format!("can't start: {error}"), false))?;
        match tokio::time::timeout(self.timeout, child.wait()).await {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(Ok(status)) => Err(failure(format!("ended with {status}"), status.code().is_none())),
            Ok(Err(error)) => Err(failure(format!("was lost: {error}"), true)),
            Err(_) => {
                if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                    // It fails only if the group has ended meanwhile.
                    _ = kill_process_group(group, Signal::KILL);
                }
                Err(failure(format!("was killed after {} s", self.timeout.as_secs()), true))
            }
        }
    }

    fn spawn(&self, call: &Call) -> io::Result<Child> {
        // Unlike a pipe, a file never blocks us, and is whole even if we are killed.
        let mut input = tempfile::tempfile()?;
        writeln!(input, "{}", call.body)?;
        input.rewind()?;
        let mut command = Command::new(&self.name);
        command.args(&self.arguments).env("ROTWATCH_IDEMPOTENCY_KEY", &call.key);
        // In a group of its own, its children time out with it and Ctrl-C lets it finish.
        command.stdin(input).stdout(io::stderr()).process_group(0).spawn()
    }
}
