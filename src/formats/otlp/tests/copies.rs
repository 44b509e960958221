//! Each call counts once, however many spans and log records describe it.

use super::*;

#[test]
fn sums_embeddings_and_other_spans_are_counted_and_give_nothing() {
    let request = traces(&[
        span(3, 2, [10, 20], chat(100, json!({}))),
        span(4, 2, [30, 40], chat(200, json!({}))),
        span(2, 1, [5, 45], json!({"gen_ai.usage.input_tokens": 300})),
        span(5, 1, [50, 60], chat(7, json!({"gen_ai.operation.name": "embeddings"}))),
        span(6, 1, [50, 60], json!({"llm.request.type": "embedding", "gen_ai.usage.prompt_tokens": 7})),
        span(7, 1, [50, 60], json!({"openinference.span.kind": "AGENT", "llm.token_count.prompt": 300})),
        span(8, 1, [50, 60], json!({"http.request.method": "GET", "error.type": "500"})),
        span(1, 0, [0, 99], agent("coder")),
    ]);
    assert_eq!(story(&request), ["c: 100", "c: 200"]);
    assert_eq!((mapped(&request, "").unrelated, &events(&request)[0]["agent_name"]), (6, &json!("coder")));
}

#[test]
fn a_call_recorded_twice_is_one_call_with_what_both_know() {
    let inner = chat(100, json!({"gen_ai.response.id": "r1"}));
    let outer = json!({"openinference.span.kind": "LLM", "llm.token_count.prompt": 100, "llm.model_name": "o3", "session.id": "s"});
    let outer = with(span(1, 0, [0, 30], outer), json!({"scope": "framework"}));
    let elsewhere = with(span(2, 0, [10, 20], inner.clone()), json!({"traceId": "1".repeat(32)}));
    for inner in [span(2, 1, [10, 20], inner.clone()), span(2, 0, [10, 20], inner), elsewhere] {
        let found = events(&traces(&[inner.clone(), outer.clone(), inner]));
        let facts = found.iter().map(|call| json!([call["agent_id"], call["model"], call["call_id"]]));
        assert_eq!(Vec::from_iter(facts), [json!(["s", "o3", "r1"])]);
    }
}

#[test]
fn copies_in_different_requests_share_an_id_and_equal_calls_in_a_row_do_not() {
    let id = |number, times| {
        events(&traces(&[span(number, 0, times, chat(100, json!({})))]))[0]["event_id"].clone()
    };
    assert_eq!(id(1, [100, 2000]), id(2, [103, 1990]));
    assert_ne!(id(1, [100, 2000]), id(2, [2000, 4000]));
    assert_ne!(id(1, [100, 200]), id(2, [200, 300]));
    let at_once = [1, 2].map(|number| span(number, 0, [0, 50], chat(100, json!({}))));
    assert_eq!(story(&traces(&at_once)).len(), 2);
}

#[test]
fn a_call_s_log_and_its_span_share_an_id_without_the_provider_s() {
    let span = span(1, 0, [0, 1], chat(1000, json!({})));
    let mut log = logs(json!({}), &[("gen_ai.client.inference.operation.details", chat(1000, json!({})))]);
    let record = &mut log["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0];
    (record["traceId"], record["spanId"]) = (span["traceId"].clone(), span["spanId"].clone());
    let [of_log, of_span] = [log, traces(&[span])].map(|request| events(&request)[0]["call_id"].clone());
    assert!(of_log.is_string() && of_log == of_span, "{of_log} {of_span}");
}
