//! The views of both stores, and the SQL that `rotwatch schema` prints.

use serde_json::json;

use crate::site::*;
use crate::support::*;

/// `told` fails to take its advice, is told again, and takes it.
fn told_twice() -> String {
    let call = |at: u32| json!({"type": "llm_call", "agent_id": "told", "model": "o4-mini", "input_tokens": 199_000, "timestamp": at});
    let advice = replay(&lines(&[call(1_772_355_000)]))[0]["recommendations"][0]["id"].take();
    let result = |result: &str, at: u32| json!({"type": "recommendation_result", "agent_id": "told", "recommendation_id": advice, "result": result, "timestamp": at});
    lines(&[
        call(1_772_355_000),
        result("failed", 1_772_355_001),
        result("applied", 1_772_355_002),
        json!({"type": "compacted", "agent_id": "told", "tokens_after": 9000, "timestamp": 1_772_355_003}),
    ])
}

#[track_caller]
fn assert_the_views_answer(site: &Site) {
    let questions: [(&str, &[&str]); 8] = [
        (
            "SELECT session_id, status, tokens, closed + 0 FROM agents WHERE agent_id = 'veteran' ORDER BY 1",
            &["new\thealthy\t1000\t0", "old\thealthy\t20000\t1"],
        ),
        (
            "SELECT model, sum(sessions), sum(healthy), sum(warning), sum(critical) FROM model_health GROUP BY 1 ORDER BY 1",
            &["claude-sonnet-4\t1\t0\t1\t0", "gpt-4o\t3\t1\t0\t2", "o3\t2\t2\t0\t0", "o4-mini\t1\t0\t0\t1"],
        ),
        (
            "SELECT model, contexts, p10_tokens, median_tokens, p90_tokens FROM unhealthy_sizes ORDER BY 1",
            &[
                "claude-sonnet-4\t1\t155000\t155000\t155000",
                "gpt-4o\t2\t74000\t74000\t126000",
                "o4-mini\t1\t199000\t199000\t199000",
            ],
        ),
        // A recommendation has one row however many results it gets, and the last result stands.
        (
            "SELECT agent_id, attempts, result, score_after > 90, delay_seconds, tokens_freed, actual_gain > 50 \
             FROM trigger_effects WHERE compacted ORDER BY 1",
            &["told\t2\tapplied\t1\t2\t190000\t1", "veteran\t1\t\t\\N\t1\t106000\t1"],
        ),
        ("SELECT count(*) FROM reports WHERE agent_id = 'told' AND report LIKE '%\"result\":{%'", &["2"]),
        (
            "SELECT day, team, version, agent_name, tool, sessions, peak_tokens FROM tool_usage",
            &["2026-03-01\tsearch\t2\tCoder\tfetch_logs\t1\t144000"],
        ),
        ("SELECT agent_id, outcome, llm_calls FROM closed_sessions", &["veteran\tsuccess\t1"]),
        (
            "SELECT session_id, closed + 0, outcome, llm_calls, peak_tokens, compactions FROM sessions \
             WHERE agent_name = 'Coder' ORDER BY 1",
            &["new\t0\t\t1\t1000\t0", "old\t1\tsuccess\t1\t126000\t1", "s1\t0\t\t6\t122000\t0"],
        ),
    ];
    for (question, answer) in questions {
        assert_eq!(site.sql(question), answer, "{question}");
    }
}

#[test]
fn sqlites_views_answer_their_questions_even_after_pruned_reports_come_again() {
    let site = Site::on_sqlite();
    site.fill(&(told_twice() + &fleet()));
    assert_the_views_answer(&site);
    site.sql(
        "INSERT INTO report_log SELECT NULL, recorded_at, timestamp, report_id || 'again', agent_id, session_id, \
         triggers, compacted, closed, report FROM report_log WHERE agent_id = 'hoarder'",
    );
    assert_eq!(site.sql("SELECT sum(llm_calls) FROM usage WHERE agent_id = 'hoarder'"), ["6"]);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn clickhouses_views_answer_their_questions_even_after_reports_are_stored_twice() {
    let site = Site::on_clickhouse(&Deployment::new());
    site.fill(&(told_twice() + &fleet()));
    assert_the_views_answer(&site);
    site.sql("SYSTEM STOP MERGES agent_log");
    site.sql("SYSTEM STOP MERGES usage_log");
    site.sql("INSERT INTO report_log SELECT * FROM report_log WHERE sequence < 3");
    assert_the_views_answer(&site);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn the_printed_schema_makes_what_the_daemon_makes() {
    let (by_daemon, by_hand) = (Deployment::new(), Deployment::new());
    Daemon::spawn(by_daemon.rotwatch("serve").args(["--roles", "history"])).ready().stop();
    let script = run(by_hand.rotwatch("schema").args(["--format", "json"]), "").ok().json();
    for (number, line) in script.iter().enumerate() {
        // The first statement makes the database that the others run in.
        let deployment = if number == 0 { &by_daemon } else { &by_hand };
        deployment.sql(line["statement"].as_str().unwrap());
    }
    let tables = |deployment: &Deployment| {
        deployment.sql(
            "SELECT replaceAll(create_table_query, database, '') FROM system.tables \
             WHERE database = currentDatabase() ORDER BY name",
        )
    };
    assert_eq!(tables(&by_hand), tables(&by_daemon));
    assert_eq!(by_hand.sql("SELECT version FROM schema_migrations ORDER BY version"), ["1", "2"]);
    let immortal = "SELECT name FROM system.tables WHERE database = currentDatabase() \
                    AND engine LIKE '%MergeTree' AND engine_full NOT LIKE '%TTL %'";
    assert_eq!(by_hand.sql(immortal), ["schema_migrations"]);
    let unflushed = immortal.replace("TTL ", "fsync_after_insert = 1");
    assert_eq!(by_hand.sql(&unflushed), ["schema_migrations"]);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn with_a_cluster_a_database_that_an_administrator_made_is_migrated() {
    let deployment = Deployment::new();
    let server = Deployment { name: "default".into(), ..deployment.clone() };
    server.sql(&format!("CREATE DATABASE {}", deployment.name));
    let daemon =
        Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_CLICKHOUSE__CLUSTER", "main")).ready();
    deployment.send(r#"{"type": "llm_call", "agent_id": "a", "input_tokens": 5}"#);
    assert_eq!(deployment.await_history(1).len(), 1);
    assert_contains(&daemon.log(), "history isn't replicated");
}

#[test]
fn with_a_cluster_every_printed_engine_is_replicated() {
    let script = run(rotwatch().args(["schema", "--cluster", "main"]), "").ok().stdout;
    assert_contains(
        &script,
        "CREATE DATABASE IF NOT EXISTS `rotwatch` ON CLUSTER `main` ENGINE = Replicated(",
    );
    assert_eq!(script.matches("ENGINE = Replicated").count(), script.matches("CREATE TABLE").count() + 1);
}
