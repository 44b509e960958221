package peer;

import org.apache.avro.util.Utf8;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import rotwatch.Event;

/** Updates a session with each call, and reports on it. Other events are passed over. */
final class Scorer extends ContextualProcessor<byte[], Event, byte[], byte[]> {
  static final String STORE = "sessions";
  private static final Utf8 CALL = new Utf8("llm_call");

  private final ReportWriter reports = new ReportWriter();
  private KeyValueStore<String, Session> sessions;

  @Override
  public void init(ProcessorContext<byte[], byte[]> context) {
    super.init(context);
    sessions = context.getStateStore(STORE);
  }

  @Override
  public void process(Record<byte[], Event> record) {
    Event call = record.value();
    if (!CALL.equals(call.getType())) {
      return;
    }
    String key = call.getAgentId() + "/" + call.getSessionId();
    Session session = sessions.get(key);
    if (session == null) {
      session = new Session(call.getTimestamp().toEpochMilli());
    }
    String name = call.getModel().toString();
    Model model = Model.of(name, call.getContextWindow());
    session.apply(call, model, Prices.of(name));
    sessions.put(key, session);
    context().forward(record.withValue(reports.write(key, call, session, model)));
  }
}
