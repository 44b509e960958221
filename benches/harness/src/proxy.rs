//! Makes brokers on this machine seem far away, by holding back what passes between them and a client.
//!
//! Brokers tell clients where to connect, so their addresses in each response are replaced by the proxy's.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use memchr::memmem;

use crate::cluster::Cluster;

/// A host's name and then its port, as Kafka's protocol has them: a broker's, and the proxy's for it.
type Rewrite = [Vec<u8>; 2];

#[derive(clap::Args)]
pub struct Proxy {
    #[arg(long)]
    round_trip_ms: u64,
}

impl Proxy {
    pub fn run(&self, cluster: &Cluster) -> Result<()> {
        let (mut routes, mut rewrites, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
        for (host, port) in cluster.brokers()? {
            ensure!(
                matches!(&*host, "127.0.0.1" | "localhost"),
                "the broker on {host} isn't on this machine"
            );
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let own = i32::from(listener.local_addr()?.port());
            rewrites.push([port, own].map(|port| [host.as_bytes(), &port.to_be_bytes()].concat()));
            addresses.push(format!("{host}:{own}"));
            routes.push((listener, format!("{host}:{port}")));
        }
        println!("{:?}", addresses.join(","));
        let (delay, rewrites) = (Duration::from_millis(self.round_trip_ms) / 2, &rewrites);
        scope(|threads| {
            for (listener, broker) in &routes {
                threads.spawn(move || {
                    for client in listener.incoming() {
                        threads.spawn(move || {
                            if let Err(error) = join(client, broker, delay, rewrites) {
                                eprintln!("proxy: {error:#}");
                            }
                        });
                    }
                });
            }
        });
        Ok(())
    }
}

fn join(client: io::Result<TcpStream>, broker: &str, delay: Duration, rewrites: &[Rewrite]) -> Result<()> {
    let (client, broker) = (client?, TcpStream::connect(broker).context("can't reach the broker")?);
    client.set_nodelay(true).and(broker.set_nodelay(true))?;
    // Connecting takes a round trip too.
    sleep(2 * delay);
    scope(|threads| {
        threads.spawn(|| relay(&client, &broker, delay, &[]));
        relay(&broker, &client, delay, rewrites);
    });
    Ok(())
}

/// Any number of messages may be on their way, as on a link with ample bandwidth. An error means that
/// one side has gone, which the other is then told.
fn relay(from: &TcpStream, mut to: &TcpStream, delay: Duration, rewrites: &[Rewrite]) {
    let (sender, under_way) = mpsc::channel();
    scope(|threads| {
        threads.spawn(move || {
            while let Ok(message) = read_message(from, rewrites)
                && sender.send((Instant::now() + delay, message)).is_ok()
            {}
        });
        _ = under_way.into_iter().try_for_each(|(due, message)| {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&message)
        });
        _ = to.shutdown(Shutdown::Both);
    });
}

fn read_message(mut from: &TcpStream, rewrites: &[Rewrite]) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut message = vec![0; 4 + u32::from_be_bytes(length) as usize];
    message[..4].copy_from_slice(&length);
    from.read_exact(&mut message[4..])?;
    for [theirs, ours] in rewrites {
        for at in Vec::from_iter(memmem::find_iter(&message, theirs)) {
            message[at..at + ours.len()].copy_from_slice(ours);
        }
    }
    Ok(message)
}
