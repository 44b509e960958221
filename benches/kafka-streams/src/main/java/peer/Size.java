package peer;

import java.nio.ByteBuffer;

/** The context's size and the next call's, as docs/scoring.md defines them for calls alone. */
final class Size {
  static final int BYTES = 7 * Integer.BYTES + 2 + Makeup.BYTES;

  private static final int LEAST_FALL = 5000;
  /** A size that only the next call can bear out. */
  private static final byte NO_DOUBT = 0, FALL = 1, JUMP = 2;

  final Makeup makeup = new Makeup();
  int tokens;
  int reply;
  private int reasoning;
  /** Fading totals of reasoning, and of how much of it the next prompt carried. */
  private int reasoned;

  private int kept;
  private byte doubt;
  private int doubtedFrom;
  /** The run of growing side calls, and the size of the last. */
  private byte sideCalls;

  private int sideTokens;

  long projected() {
    return (long) tokens + reply + keptReasoning();
  }

  int keptReasoning() {
    return (int) Math.round(reasoning * (kept / (reasoned + 500.0)));
  }

  /** Whether a call is too small to carry the conversation. */
  boolean isOnTheSide(int input) {
    boolean carriesOn = input > sideTokens && input <= 2 * sideTokens;
    sideCalls = (byte) (carriesOn ? sideCalls + 1 : 1);
    boolean aside = input < LEAST_FALL && 20 * input < tokens && sideCalls < 6;
    sideTokens = aside ? input : 0;
    return aside;
  }

  /** Returns whether the call confirms a compaction. */
  boolean call(int input, int output, int reasoningOutput, Model model) {
    boolean compacted = tokens > 0 && compare(input);
    if (compacted) {
      makeup.open(input);
    } else if (tokens == 0 && input <= Math.min(60_000, model.window() / 2)) {
      makeup.fixed = input;
    }
    tokens = input;
    reasoning = Math.min(reasoningOutput, output);
    reply = output - reasoning;
    return compacted;
  }

  private boolean compare(int size) {
    long expected = projected();
    long nearly = Math.round(doubtedFrom * 0.9);
    byte doubted = doubt;
    doubt = NO_DOUBT;
    if (doubted == FALL && size - (expected - tokens) >= nearly
        || doubted == JUMP && isFarBelow(size, tokens) && size >= nearly) {
      makeup.grow(Math.max(0, size - doubtedFrom), reply, keptReasoning());
      return false;
    }
    doubtedFrom = tokens;
    if (isFarBelow(size, tokens - makeup.reasoning)) {
      doubt = FALL;
      return doubted == FALL;
    }
    int dropped = size < tokens ? (int) Math.min(makeup.reasoning, expected - size) : 0;
    int growth = Math.max(0, size + dropped - tokens);
    makeup.reasoning -= dropped;
    if (isFarBelow(expected, size)) {
      doubt = JUMP;
    } else if (reasoning > 0 && dropped == 0) {
      kept = (int) Math.round(kept * 0.9) + Math.min(Math.max(0, growth - reply), reasoning);
      reasoned = (int) Math.round(reasoned * 0.9) + reasoning;
    }
    makeup.grow(growth, reply, keptReasoning());
    makeup.fit(size);
    return doubted == FALL;
  }

  private static boolean isFarBelow(long low, long high) {
    return low <= Math.round(high * 0.7) && high - low >= LEAST_FALL;
  }

  void write(ByteBuffer out) {
    out.putInt(tokens).putInt(reply).putInt(reasoning).putInt(reasoned).putInt(kept).putInt(doubtedFrom).put(doubt);
    makeup.write(out.put(sideCalls).putInt(sideTokens));
  }

  void read(ByteBuffer in) {
    tokens = in.getInt();
    reply = in.getInt();
    reasoning = in.getInt();
    reasoned = in.getInt();
    kept = in.getInt();
    doubtedFrom = in.getInt();
    doubt = in.get();
    sideCalls = in.get();
    sideTokens = in.getInt();
    makeup.read(in);
  }
}
