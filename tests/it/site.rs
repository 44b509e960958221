//! A service on either store, a small fleet to fill it, and the Python clients that visit it.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

use reqwest::blocking::Client;
use rusqlite::types::Value as SqlValue;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub const READ_TOKEN: &str = "reading-secret";
pub const INGEST_TOKEN: &str = "ingesting-secret";
/// Would break out of a page, a query, a path or a terminal, if it weren't kept as text.
pub const ODD_ID: &str = "<img src=x>'; -- \\ \"? #%2F/é\u{1b}[0m";

pub struct Site {
    /// Takes the events. Any other is a replica that only answers.
    daemons: Vec<Daemon>,
    home: TempDir,
    /// None on SQLite.
    deployment: Option<Deployment>,
}

impl Site {
    pub fn on_sqlite() -> Self {
        Self::start(vec![with_args(rotwatch(), &["serve"])])
    }

    pub fn on_clickhouse(deployment: &Deployment) -> Self {
        let serve = || deployment.rotwatch("serve");
        let site = Self::start(vec![serve(), with_args(serve(), &["--roles", "api"])]);
        let version = || deployment.try_sql("SELECT max(version) FROM schema_migrations");
        eventually("the last migration", || (version() == Ok(vec!["2".into()])).then_some(()));
        Self { deployment: Some(deployment.clone()), ..site }
    }

    fn start(commands: Vec<Command>) -> Self {
        let home = TempDir::new().unwrap();
        let spawn = |mut command: Command| {
            command
                .env("ROTWATCH_HTTP__READ_TOKEN", READ_TOKEN)
                .env("ROTWATCH_HTTP__INGEST_TOKEN", INGEST_TOKEN);
            Daemon::spawn(command.current_dir(&home)).ready()
        };
        Self { daemons: commands.into_iter().map(spawn).collect(), home, deployment: None }
    }

    pub fn writer(&self) -> &Daemon {
        &self.daemons[0]
    }

    pub fn reader(&self) -> &Daemon {
        self.daemons.last().unwrap()
    }

    pub fn get(&self, path: &str, query: &[(&str, &str)]) -> (u16, Value) {
        let url = reqwest::Url::parse_with_params(&format!("{}{path}", self.reader().url), query).unwrap();
        let response = Client::new().get(url).bearer_auth(READ_TOKEN).send().unwrap();
        (response.status().as_u16(), response.json().unwrap())
    }

    #[track_caller]
    pub fn ask(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let (status, answer) = self.get(path, query);
        assert_eq!(status, 200, "{path} {query:?}: {answer}");
        answer
    }

    /// A query's rows from either store, as ClickHouse prints them.
    pub fn sql(&self, query: &str) -> Vec<String> {
        match &self.deployment {
            Some(deployment) => deployment.sql(query),
            None => sqlite_rows(&self.home.path().join("rotwatch.db"), query),
        }
    }

    /// Sends `events`, and returns their reports once the store has them all.
    pub fn fill(&self, events: &str) -> Vec<Value> {
        let stored = || self.ask("/v1/stats", &[])["total_reports"].as_u64().unwrap() as usize;
        let (before, reports) = (stored(), replay(events));
        let mut send = with_args(rotwatch(), &["send", "-", "--url", &self.writer().url]);
        run(send.env("ROTWATCH_HTTP__INGEST_TOKEN", INGEST_TOKEN), events).ok();
        eventually("the reports", || (stored() == before + reports.len()).then_some(()));
        if let Some(deployment) = &self.deployment {
            deployment.await_history(before + reports.len());
        }
        reports
    }

    /// Runs a script from `tests/clients` against this site.
    pub fn visit(&self, script: &str, arguments: &[&str]) {
        let mut command = client(script);
        command.args(arguments).envs([
            ("WRITER", self.writer().url.as_str()),
            ("READER", &self.reader().url),
            ("READ_TOKEN", READ_TOKEN),
            ("INGEST_TOKEN", INGEST_TOKEN),
            ("ODD_ID", ODD_ID),
        ]);
        run(&mut command, "").ok();
    }
}

pub fn sqlite_rows(file: &Path, query: &str) -> Vec<String> {
    let file = rusqlite::Connection::open(file).unwrap();
    let mut rows = file.prepare(query).unwrap();
    let columns = rows.column_count();
    let spelled = |value| match value {
        SqlValue::Integer(number) => number.to_string(),
        SqlValue::Real(number) => number.to_string(),
        SqlValue::Text(text) => text,
        _ => "\\N".into(),
    };
    let line = |row: &rusqlite::Row| (0..columns).map(|at| row.get(at).map(spelled)).collect();
    rows.query_map([], line).unwrap().map(|cells: Result<Vec<_>, _>| cells.unwrap().join("\t")).collect()
}

pub fn with_args(mut command: Command, arguments: &[&str]) -> Command {
    command.args(arguments);
    command
}

pub fn client(script: &str) -> Command {
    static INSTALL: Once = Once::new();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    INSTALL.call_once(|| drop(run(&mut Command::new(root.join("scripts/clients")), "").ok()));
    let mut command = Command::new(root.join("target/clients/bin/python"));
    command.arg(root.join("tests/clients").join(script)).env("BINARY", rotwatch().get_program());
    command
}

/// From worst to best, the live agents are `hoarder`, `ODD_ID`, then `hoarder/helper` and `..` in a tie.
/// `veteran` has ended one session, after compacting as it was told, and goes on in another.
pub fn fleet() -> String {
    let mut events = Vec::new();
    let mut add = |who: &Value, mut event: Value| {
        event["timestamp"] = (1_772_355_600 + events.len()).into();
        event.as_object_mut().unwrap().extend(who.as_object().unwrap().clone());
        events.push(event);
    };
    let call = |model, tokens: u32| json!({"type": "llm_call", "model": model, "input_tokens": tokens});

    let labels = json!({"team": "search", "version": "2"});
    let hoarder = json!({"agent_id": "hoarder", "session_id": "s1", "agent_name": "Coder", "labels": labels});
    for step in 0..6 {
        add(&hoarder, call("gpt-4o", 2000 + step * 24_000));
        let id = format!("logs-{step}");
        add(
            &hoarder,
            json!({"type": "tool_call", "tool": "fetch_logs", "call_id": id, "result_tokens": 24_000}),
        );
    }
    let odd =
        json!({"agent_id": ODD_ID, "session_id": ODD_ID, "agent_name": ODD_ID, "labels": {ODD_ID: ODD_ID}});
    add(&odd, call("claude-sonnet-4", 155_000));
    add(&json!({"agent_id": "hoarder/helper", "parent_agent_id": "hoarder"}), call("o3", 50_000));
    add(&json!({"agent_id": "..", "labels": {"team": "search"}}), call("o3", 50_000));

    let veteran = |session| json!({"agent_id": "veteran", "session_id": session, "agent_name": "Coder"});
    add(&veteran("old"), call("gpt-4o", 126_000));
    add(&veteran("old"), json!({"type": "compacted", "tokens_after": 20_000}));
    add(&veteran("old"), json!({"type": "session_ended", "outcome": "success"}));
    add(&veteran("new"), call("gpt-4o", 1000));
    lines(&events)
}
