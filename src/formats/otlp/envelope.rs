//! A tool's arguments and result, without what frameworks wrap them in. The model never sees that.

use serde_json::Value;

use crate::formats::codec::json;

/// OpenInference writes this for content that is hidden. As text, it would make every call look the same.
pub const HIDDEN: &str = "__REDACTED__";

/// Enough for a prompt of a million tokens. A value that would take more stays text.
const MOST_PARSED_BYTES: usize = 64 << 20;

/// What leads to LangChain's `ToolMessage`, in each way that it is written out.
const AROUND_MESSAGE: &[&str] = &["output", "data", "update", "messages", "kwargs"];

/// An attribute can't hold an object, so most hold it as JSON in a string.
pub fn parsed(value: &Value) -> Value {
    let text = value.as_str().filter(|text| text.starts_with(['{', '[', '"']) && is_affordable(text));
    text.and_then(|text| json::parse(text.as_bytes()).ok()).unwrap_or_else(|| value.clone())
}

/// A request is charged for a string as text, and as JSON it can take a hundred times that. An object takes
/// about 640 bytes once parsed, and any other value 32.
fn is_affordable(json: &str) -> bool {
    let bytes = json.bytes().map(|byte| match byte {
        b'{' => 640,
        b'[' | b',' => 32,
        _ => 0,
    });
    bytes.sum::<usize>() <= MOST_PARSED_BYTES
}

/// Unwraps the `arguments` and `result` of a tool call's event, and takes the id and the status from there.
pub fn unwrap(fields: &mut Value) {
    let arguments = parsed(&fields["arguments"]);
    if let Some(text) = arguments.get("input_str") {
        fields["arguments"] =
            arguments.get("inputs").filter(|inputs| !inputs.is_null()).unwrap_or(text).clone();
    }

    let result = parsed(&fields["result"]);
    if let Some(message) = tool_message(&result) {
        if message["tool_call_id"].is_string() {
            fields["call_id"] = message["tool_call_id"].clone();
        }
        if message["status"] == "error" {
            fields["error"] = true.into();
        }
        fields["result"] = content(&message["content"]).unwrap_or_else(|| message["content"].clone());
    } else if let Some(content) =
        content(&result).filter(|_| !result.is_string() || result != fields["result"])
    {
        fields["result"] = content;
    }
}

fn tool_message(value: &Value) -> Option<&Value> {
    match value {
        Value::Array(messages) => tool_message(messages.last()?),
        _ if value.get("tool_call_id").and(value.get("content")).is_some() => Some(value),
        _ => AROUND_MESSAGE.iter().find_map(|key| tool_message(value.get(key)?)),
    }
}

/// None for a value that is the tool's own.
fn content(value: &Value) -> Option<Value> {
    let has_only =
        |keys: &[&str]| value.as_object().is_some_and(|all| all.keys().all(|key| keys.contains(&&**key)));
    let inner = |key| value.get(key).map(|inner| content(inner).unwrap_or_else(|| inner.clone()));
    match value {
        Value::String(_) => Some(value.clone()),
        Value::Array(parts) if !parts.is_empty() && parts.iter().all(Value::is_object) => {
            let texts = parts.iter().map(|part| Some(content(part)?.as_str()?.to_owned()));
            Some(texts.collect::<Option<Vec<_>>>()?.join("\n").into())
        }
        _ if has_only(&["type", "text"]) => inner("text"),
        _ if has_only(&["output", "kwargs"]) && value.get("kwargs").is_some() => inner("output"),
        _ if has_only(&["type", "value"]) && matches!(value["type"].as_str(), Some("text" | "json")) => {
            inner("value")
        }
        _ if value["type"] == "tool_call_response" => inner("response").or_else(|| inner("result")),
        _ if has_only(&["role", "parts", "finish_reason"]) => value.get("parts").and_then(content),
        _ => None,
    }
}
