package peer;

import java.nio.ByteBuffer;
import java.util.Arrays;
import org.apache.avro.util.Utf8;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import rotwatch.Event;

/** One context window's state: its size, its cost, its active time, and a sliding window in 30 buckets. */
final class Session {
  static final Serde<Session> SERDE =
      Serdes.serdeFrom((topic, session) -> session.encode(), (topic, bytes) -> decode(bytes));

  private static final int SPAN_MS = 900_000;
  private static final int BUCKET_MS = SPAN_MS / 30;
  private static final int PAUSE_MS = 300_000;
  private static final int FIXED_BYTES = 4 * Long.BYTES + 2 * Integer.BYTES + Short.BYTES + Size.BYTES;
  /** A bucket's latest time, and then its calls and the tokens they added. */
  private static final int BUCKET_BYTES = Long.BYTES + Short.BYTES + Integer.BYTES;

  final long startedAt;
  final Size size = new Size();
  long now;
  long activeMs;
  int sequence;
  int generation;
  byte[] lastCallId;
  /** In billionths of a dollar: the session so far, which is stored, and its latest call. */
  long cost;

  long callCost;
  /** Totals over the window, as of the latest call. They aren't stored. */
  int windowCalls;

  long windowTokens;
  /** Oldest first, and kept encoded, since most of them only pass through. */
  private ByteBuffer buckets = ByteBuffer.allocate(0);

  Session(long startedAt) {
    this.startedAt = startedAt;
    now = startedAt;
  }

  void apply(Event call, Model model, Prices prices) {
    long at = Math.max(now, call.getTimestamp().toEpochMilli());
    activeMs += Math.min(at - now, PAUSE_MS);
    now = at;
    callCost = prices.charge(call);
    cost += callCost;
    long expected = size.projected();
    int input = call.getInputTokens().intValue();
    if (!size.isOnTheSide(input)) {
      var id = (Utf8) call.getCallId();
      lastCallId = Arrays.copyOf(id.getBytes(), id.getByteLength());
      if (size.call(input, call.getOutputTokens().intValue(), call.getReasoningTokens().intValue(), model)) {
        generation++;
        activeMs = 0;
      }
    }
    slide(sequence++ == 0 ? 0 : (int) Math.max(0, size.projected() - expected));
  }

  private void slide(int added) {
    var slid = ByteBuffer.allocate(buckets.remaining() + BUCKET_BYTES);
    int calls = 1;
    windowCalls = 1;
    windowTokens = added;
    while (buckets.hasRemaining()) {
      long latest = buckets.getLong();
      short bucketCalls = buckets.getShort();
      int bucketTokens = buckets.getInt();
      if (latest <= now - SPAN_MS) {
        continue;
      }
      windowCalls += bucketCalls;
      windowTokens += bucketTokens;
      if (latest / BUCKET_MS == now / BUCKET_MS) {
        calls += bucketCalls;
        added += bucketTokens;
      } else {
        slid.putLong(latest).putShort(bucketCalls).putInt(bucketTokens);
      }
    }
    buckets = slid.putLong(now).putShort((short) calls).putInt(added).flip();
  }

  private byte[] encode() {
    var out = ByteBuffer.allocate(FIXED_BYTES + lastCallId.length + buckets.remaining());
    out.putLong(startedAt).putLong(now).putLong(activeMs).putLong(cost).putInt(sequence).putInt(generation);
    size.write(out);
    out.putShort((short) lastCallId.length).put(lastCallId);
    return out.put(buckets.duplicate()).array();
  }

  private static Session decode(byte[] bytes) {
    if (bytes == null) {
      return null;
    }
    var in = ByteBuffer.wrap(bytes);
    var session = new Session(in.getLong());
    session.now = in.getLong();
    session.activeMs = in.getLong();
    session.cost = in.getLong();
    session.sequence = in.getInt();
    session.generation = in.getInt();
    session.size.read(in);
    session.lastCallId = new byte[in.getShort()];
    in.get(session.lastCallId);
    session.buckets = in;
    return session;
  }
}
