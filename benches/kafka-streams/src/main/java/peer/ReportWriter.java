package peer;

import com.fasterxml.jackson.core.JsonFactoryBuilder;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.core.SerializableString;
import com.fasterxml.jackson.core.StreamWriteFeature;
import com.fasterxml.jackson.core.io.SerializedString;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Instant;
import org.apache.avro.util.Utf8;
import rotwatch.Event;

/** Streams a report as JSON. The parts that this application doesn't compute are encoded once. */
final class ReportWriter {
  private static final SerializableString POLICY =
      new SerializedString("{\"name\":\"default\",\"mode\":\"enforce\",\"revision\":\"00000000\"}");
  private static final SerializableString QUALITY =
      new SerializedString(
          "{\"score\":null,\"density\":null,\"contamination_score\":null,\"freshness\":null,"
              + "\"insufficient_context\":false,\"coverage\":0.0,\"inferred\":null}");
  private static final SerializableString PATTERNS =
      new SerializedString(
          "{\"score\":1.0,\"lost_in_middle\":null,\"poisoning\":null,\"distraction\":null,"
              + "\"confusion\":null,\"clash\":null,\"loop\":null}");
  private static final SerializableString NO_ENTRIES = new SerializedString("{}");
  private static final SerializableString NO_ITEMS = new SerializedString("[]");

  private final ByteArrayOutputStream bytes = new ByteArrayOutputStream(2048);
  private final JsonGenerator json;

  ReportWriter() {
    var factory =
        new JsonFactoryBuilder()
            .rootValueSeparator((String) null)
            .enable(StreamWriteFeature.USE_FAST_DOUBLE_WRITER)
            .build();
    try {
      json = factory.createGenerator(bytes);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  byte[] write(String key, Event call, Session session, Model model) {
    var capacity = Capacity.of(session.size.tokens, session.activeMs / 60_000.0, model);
    bytes.reset();
    try {
      json.writeStartObject();
      identity(key, call, session);
      headline(capacity.score(), session);
      model(call, model);
      context(session, model);
      window(session);
      capacity(capacity);
      raw("quality", QUALITY);
      raw("patterns", PATTERNS);
      raw("recommendations", NO_ITEMS);
      cost(call, session);
      json.writeEndObject();
      json.flush();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    return bytes.toByteArray();
  }

  private void identity(String key, Event call, Session session) throws IOException {
    json.writeNumberField("schema_version", 1);
    String name = Long.toHexString(key.hashCode() * 0x9e3779b97f4a7c15L);
    json.writeStringField("report_id", name + "." + Long.toHexString(session.startedAt) + "-" + session.sequence);
    json.writeNumberField("sequence", session.sequence);
    json.writeStringField("timestamp", Instant.ofEpochMilli(session.now).toString());
    text("cause", call.getType());
    text("agent_id", call.getAgentId());
    text("session_id", call.getSessionId());
    text("agent_name", call.getAgentName());
    text("parent_agent_id", call.getParentAgentId());
    text("task_id", call.getTaskId());
    text("trace_id", call.getTraceId());
    json.writeObjectFieldStart("labels");
    for (var label : call.getLabels().entrySet()) {
      text(label.getKey().toString(), label.getValue());
    }
    json.writeEndObject();
    raw("policy", POLICY);
  }

  private void headline(int score, Session session) throws IOException {
    json.writeNumberField("health_score", score);
    json.writeStringField(
        "status", score > 80 ? "healthy" : score > 60 ? "warning" : score > 40 ? "degraded" : "critical");
    json.writeNullField("limiting_signal");
    json.writeStringField("started_at", Instant.ofEpochMilli(session.startedAt).toString());
    json.writeNumberField("lowest_score", score);
  }

  private void model(Event call, Model model) throws IOException {
    json.writeObjectFieldStart("model");
    text("name", call.getModel());
    json.writeStringField("profile", model.profile());
    json.writeNumberField("context_window", model.window());
    json.writeStringField("window_source", model.source());
    json.writeNumberField("onset", model.onset());
    json.writeNumberField("danger_zone", model.dangerZone());
    json.writeNullField("limit_tokens");
    json.writeNullField("limit_source");
    json.writeEndObject();
  }

  private void context(Session session, Model model) throws IOException {
    json.writeObjectFieldStart("context");
    json.writeNumberField("tokens", session.size.tokens);
    json.writeNumberField("projected_tokens", session.size.projected());
    json.writeNumberField("utilization", Math.round(1e4 * session.size.tokens / model.window()) / 1e4);
    json.writeNullField("calls_until_full");
    json.writeNumberField("generation", session.generation);
    json.writeFieldName("last_call_id");
    json.writeUTF8String(session.lastCallId, 0, session.lastCallId.length);
    kinds(session.size);
    json.writeNullField("mid_task");
    json.writeEndObject();
  }

  /** Each part takes what it can of the projected size, and the rest is unexplained. */
  private void kinds(Size size) throws IOException {
    json.writeObjectFieldStart("tokens_by_kind");
    long left = size.projected();
    left -= kind("system", Math.min(left, size.makeup.fixed));
    long reply = size.makeup.reply + size.reply;
    long reasoning = size.makeup.reasoning + size.keptReasoning();
    left -= kind("reply", left < reply + reasoning ? Math.round(reply * (left / (double) (reply + reasoning))) : reply);
    left -= kind("reasoning", Math.min(left, reasoning));
    kind("other", left);
    json.writeEndObject();
  }

  private long kind(String name, long tokens) throws IOException {
    if (tokens > 0) {
      json.writeNumberField(name, tokens);
    }
    return tokens;
  }

  private void window(Session session) throws IOException {
    json.writeObjectFieldStart("window");
    json.writeNumberField("llm_calls", session.windowCalls);
    json.writeNumberField("tool_calls", 0);
    json.writeNumberField("tool_errors", 0);
    json.writeNumberField("tokens_added", session.windowTokens);
    raw("tokens_by_tool", NO_ENTRIES);
    json.writeEndObject();
  }

  private void capacity(Capacity capacity) throws IOException {
    json.writeObjectFieldStart("capacity");
    json.writeNumberField("score", capacity.score());
    json.writeStringField("retrieval_accuracy", capacity.retrieval());
    json.writeStringField("middle_content_risk", capacity.middleRisk());
    json.writeStringField("hallucination_risk", capacity.hallucinationRisk());
    json.writeStringField("tool_call_burden", "low");
    json.writeStringField("session_length_risk", capacity.lengthRisk());
    json.writeEndObject();
  }

  private void cost(Event call, Session session) throws IOException {
    json.writeObjectFieldStart("cost");
    json.writeNumberField("call_usd", session.callCost / 1e9);
    json.writeNumberField("session_usd", session.cost / 1e9);
    json.writeNumberField("priced_usd", session.cost / 1e9);
    json.writeNumberField("unpriced_calls", 0);
    json.writeNumberField("session_cache_misses", 0);
    json.writeNumberField("session_cache_miss_usd", 0.0);
    json.writeNullField("cache_miss");
    json.writeArrayFieldStart("charges");
    json.writeStartObject();
    text("model", call.getModel());
    json.writeNumberField("usd", session.callCost / 1e9);
    json.writeNumberField("calls", 1);
    json.writeNumberField("unpriced_calls", 0);
    json.writeNumberField("input_tokens", call.getInputTokens());
    json.writeNumberField("cache_read_tokens", call.getCacheReadTokens());
    json.writeNumberField("cache_write_tokens", call.getCacheWriteTokens());
    json.writeNumberField("cache_write_1h_tokens", 0);
    json.writeNumberField("output_tokens", call.getOutputTokens());
    json.writeNullField("cache_miss");
    json.writeNumberField("cache_miss_usd", 0.0);
    raw("usd_by_tool", NO_ENTRIES);
    json.writeEndObject();
    json.writeEndArray();
    raw("tokens_by_tool", NO_ENTRIES);
    json.writeEndObject();
  }

  /** Avro's strings are still UTF-8, so they are copied without being decoded. */
  private void text(String name, CharSequence value) throws IOException {
    json.writeFieldName(name);
    if (value instanceof Utf8 utf8) {
      json.writeUTF8String(utf8.getBytes(), 0, utf8.getByteLength());
    } else {
      json.writeString((String) value);
    }
  }

  private void raw(String name, SerializableString value) throws IOException {
    json.writeFieldName(name);
    json.writeRawValue(value);
  }
}
