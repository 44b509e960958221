package peer;

import java.nio.ByteBuffer;

/** The parts of the latest prompt that calls alone can explain. */
final class Makeup {
  static final int BYTES = 3 * Integer.BYTES;

  int fixed;
  int reply;
  int reasoning;

  /** Begins a generation with a prompt of this size. */
  void open(int size) {
    fixed = Math.min(fixed, size);
    reply = 0;
    reasoning = 0;
  }

  void grow(int growth, int lastReply, int lastReasoning) {
    int replied = Math.min(lastReply, growth);
    reply += replied;
    reasoning += Math.min(lastReasoning, growth - replied);
  }

  /** Shrinks the conversation evenly, if a prompt of this size can't hold it. */
  void fit(int size) {
    fixed = Math.min(fixed, size);
    if (reply + reasoning > size - fixed) {
      double share = (size - fixed) / (double) (reply + reasoning);
      reply = (int) Math.round(reply * share);
      reasoning = (int) Math.round(reasoning * share);
    }
  }

  void write(ByteBuffer out) {
    out.putInt(fixed).putInt(reply).putInt(reasoning);
  }

  void read(ByteBuffer in) {
    fixed = in.getInt();
    reply = in.getInt();
    reasoning = in.getInt();
  }
}
