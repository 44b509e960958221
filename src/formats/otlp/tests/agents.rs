//! The ids that agents get from the spans of one request.

use super::*;

#[test]
fn a_sub_agent_has_a_context_of_its_own() {
    let request = traces(&[
        span(2, 1, [1, 2], chat(100, json!({}))),
        span(5, 4, [5, 6], chat(10, json!({}))),
        span(6, 4, [7, 8], tool(json!({"gen_ai.tool.call.result": "12345678"}))),
        span(4, 3, [4, 9], agent("reader")),
        span(3, 1, [3, 10], tool(json!({"gen_ai.agent.name": "lead", "error.type": "timeout"}))),
        span(7, 1, [11, 12], chat(200, json!({}))),
        span(1, 0, [0, 13], agent("lead")),
    ]);
    assert_eq!(story(&request), ["c: 100", "c/reader: 10", "c/reader: search 2", "c: search 0!", "c: 200"]);
    assert_eq!(events(&request)[1]["parent_agent_id"], "c");
}

#[test]
fn agents_that_share_a_conversation_are_apart_and_keep_their_tools() {
    let of = |id: &str| json!({"gen_ai.conversation.id": "c", "gen_ai.agent.id": id, "gen_ai.agent.name": "worker"});
    let named = traces(&[
        span(1, 8, [0, 1], chat(100, of("w1"))),
        span(2, 9, [2, 3], chat(200, of("w2"))),
        span(3, 8, [4, 5], tool(json!({"gen_ai.agent.name": "worker"}))),
    ]);
    assert_eq!(story(&named), ["c/w1: 100", "c/w2: 200", "c/w1: search 0"]);
    let peers = [1, 2].map(|n| {
        [span(n, 0, [0, 9], agent(&format!("a{n}"))), span(n + 2, n, [n.into(), 5], chat(7, json!({})))]
    });
    assert_eq!(story(&traces(peers.as_flattened())), ["c: 7", "c/a2: 7"]);
}

#[test]
fn graph_nodes_are_agents_but_for_those_of_the_prebuilt_loop() {
    let node = |id: u8, kind: &str, path: &str| {
        let metadata = json!({"langgraph_node": "any", "langgraph_checkpoint_ns": path}).to_string();
        let attributes = json!({
            "openinference.span.kind": kind, "session.id": "s", "metadata": metadata,
            "llm.token_count.prompt": id, "tool.name": "search", "output.value": "__REDACTED__",
        });
        span(id, 100 + id, [id.into(), id.into()], attributes)
    };
    let request = traces(&[
        node(1, "LLM", "model:1"),
        node(2, "TOOL", "tools:2"),
        node(3, "LLM", "grade:3"),
        node(4, "LLM", "research:4|agent:5"),
        node(5, "TOOL", "research:4|tools:6"),
    ]);
    assert_eq!(
        story(&request),
        ["s: 1", "s: search 0", "s/grade: 3", "s/research: 4", "s/research: search 0"]
    );
}

#[test]
fn settings_name_the_agent_the_session_and_the_labels() {
    let own = json!({"gen_ai.conversation.id": "c", "worker": 7, "ticket": "t1", "role": "critic"});
    let request = traces(&[span(1, 0, [0, 1], chat(100, own))]);
    let who = |settings| {
        let event = &mapped(&request, settings).events[0].1;
        json!([event.agent_id, event.session_id, event.agent_name, event.labels])
    };
    assert_eq!(
        who("agent_id = ['absent', 'worker']\nlabels = ['team']"),
        json!(["7", "c", null, {"team": "search"}])
    );
    assert_eq!(
        who("session_id = 'ticket'\nagent_name = ['role']\nlabels = []"),
        json!(["t1/critic", "t1", "critic", {}])
    );
}
