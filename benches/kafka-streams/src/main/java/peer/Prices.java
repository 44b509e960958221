package peer;

import java.util.Map;
import rotwatch.Event;

/** Dollars for a million tokens, from config/catalog.json. A prompt over `above` pays the `longer` prices. */
record Prices(double input, double output, double cacheRead, double cacheWrite, long above, Prices longer) {
  private static final Map<String, Prices> CATALOG =
      Map.of(
          "google/gemini-3-pro-preview", new Prices(2, 12, 0.2, 2, 200_000, new Prices(4, 18, 0.4, 4)),
          "gpt-5.5", new Prices(5, 30, 0.5, 5, 272_000, new Prices(10, 45, 1, 10)),
          "claude-opus-4-8", new Prices(5, 25, 0.5, 6.25),
          "claude-sonnet-4-5", new Prices(3, 15, 0.3, 3.75, 200_000, new Prices(6, 22.5, 0.6, 7.5)),
          "gpt-4o", new Prices(2.5, 10, 1.25, 2.5));

  private Prices(double input, double output, double cacheRead, double cacheWrite) {
    this(input, output, cacheRead, cacheWrite, Long.MAX_VALUE, null);
  }

  static Prices of(String model) {
    return CATALOG.get(model);
  }

  /** What a call cost, in billionths of a dollar. */
  long charge(Event call) {
    long prompt = call.getInputTokens(), read = call.getCacheReadTokens(), written = call.getCacheWriteTokens();
    if (prompt > above) {
      return longer.charge(call);
    }
    double ofPrompt = (prompt - read - written) * input + read * cacheRead + written * cacheWrite;
    return Math.round(1000 * (ofPrompt + call.getOutputTokens() * output));
  }
}
