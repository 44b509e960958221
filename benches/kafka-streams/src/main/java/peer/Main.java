package peer;

import java.util.Properties;
import org.apache.kafka.clients.consumer.ConsumerConfig;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.state.Stores;

/**
 * Scores model calls. Arguments: brokers, application id, events topic, reports topic, state folder, and any
 * settings as key=value.
 */
public final class Main {
  public static void main(String[] args) {
    // Avro instantiates only the generated classes that it is told of.
    System.setProperty("org.apache.avro.SERIALIZABLE_CLASSES", "rotwatch.Event");
    var sessions =
        Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore(Scorer.STORE), Serdes.String(), Session.SERDE)
            .withCachingEnabled();
    var topology =
        new Topology()
            .addSource("events", new ByteArrayDeserializer(), new EventReader(), args[2])
            .addProcessor("score", Scorer::new, "events")
            .addStateStore(sessions, "score")
            .addSink("reports", args[3], new ByteArraySerializer(), new ByteArraySerializer(), "score");

    var settings = new Properties();
    settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, args[0]);
    settings.put(StreamsConfig.APPLICATION_ID_CONFIG, args[1]);
    settings.put(StreamsConfig.STATE_DIR_CONFIG, args[4]);
    settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
    settings.put(StreamsConfig.COMMIT_INTERVAL_MS_CONFIG, 100);
    // Holds every session that one commit touches, so each reaches the changelog once.
    settings.put(StreamsConfig.STATESTORE_CACHE_MAX_BYTES_CONFIG, 32 << 20);
    settings.put(StreamsConfig.ENABLE_METRICS_PUSH_CONFIG, false);
    settings.put(StreamsConfig.producerPrefix(ProducerConfig.COMPRESSION_TYPE_CONFIG), "lz4");
    settings.put(StreamsConfig.producerPrefix(ProducerConfig.BATCH_SIZE_CONFIG), 200_000);
    settings.put(StreamsConfig.consumerPrefix(ConsumerConfig.FETCH_MIN_BYTES_CONFIG), 100_000);
    settings.put(StreamsConfig.consumerPrefix(ConsumerConfig.FETCH_MAX_WAIT_MS_CONFIG), 100);
    for (int place = 5; place < args.length; place++) {
      String[] setting = args[place].split("=", 2);
      settings.put(setting[0], setting[1]);
    }

    var streams = new KafkaStreams(topology, settings);
    streams.setStateListener(
        (state, before) -> {
          System.out.println(state);
          if (state == KafkaStreams.State.ERROR) {
            Runtime.getRuntime().halt(1);
          }
        });
    Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
    streams.start();
  }
}
