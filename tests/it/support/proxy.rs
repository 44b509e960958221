use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Line {
    Up,
    Down,
    Slow,
    /// Requests get through, and the answers to inserts are lost.
    Deaf,
}

/// A faulty line to one of the test's own HTTP servers.
pub struct Proxy {
    pub url: String,
    line: Arc<Mutex<Line>>,
}

impl Proxy {
    pub fn to(url: &str) -> Self {
        let (listener, line) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Line::Up)));
        let proxy =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), line: Arc::clone(&line) };
        let server = url.trim_start_matches("http://").trim_end_matches('/').to_owned();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(&server).unwrap();
                let (to_client, to_server) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                let inserting = Arc::new(AtomicBool::new(false));
                relay(client, to_server, Arc::clone(&line), Arc::clone(&inserting), false);
                relay(server, to_client, Arc::clone(&line), inserting, true);
            }
        });
        proxy
    }

    pub fn set(&self, line: Line) {
        *self.line.lock().unwrap() = line;
    }
}

fn relay(
    mut from: TcpStream,
    mut to: TcpStream,
    line: Arc<Mutex<Line>>,
    inserting: Arc<AtomicBool>,
    answers: bool,
) {
    thread::spawn(move || {
        let mut buffer = [0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let line = *line.lock().unwrap();
            let text = String::from_utf8_lossy(&buffer[..length]);
            if text.starts_with("POST ") || text.starts_with("GET ") {
                inserting.store(text.contains("query=INSERT"), SeqCst);
            }
            match line {
                Line::Down => break,
                Line::Deaf if answers && inserting.load(SeqCst) => continue,
                Line::Slow => thread::sleep(Duration::from_millis(500)),
                _ => {}
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        _ = to.shutdown(Shutdown::Both);
    });
}
