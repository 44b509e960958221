use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Deployment, run};

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Servers of one test's own, which it may stop.
pub struct Stack {
    pub folder: TempDir,
    /// With any, Kafka has a second port that is secured.
    users: String,
    brokers: usize,
}

impl Stack {
    pub fn up() -> Self {
        Self::start(TempDir::new().unwrap(), String::new(), 1)
    }

    /// Each user's password is `password-of-NAME`, and the authority is `ca.pem` in the folder.
    pub fn secured(users: &[&str]) -> Self {
        Self::start(certificates(), users.join(" "), 1)
    }

    pub fn of_three_brokers() -> Self {
        Self::start(TempDir::new().unwrap(), String::new(), 3)
    }

    /// Kafka's `oauth` port takes tokens that are signed with these keys.
    pub fn trusting(jwks: &str) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("jwks.json"), jwks).unwrap();
        Self::start(folder, String::new(), 1)
    }

    fn start(folder: TempDir, users: String, brokers: usize) -> Self {
        let stack = Self { folder, users, brokers };
        stack.run("up");
        stack
    }

    pub fn run(&self, action: &str) -> String {
        let mut script = Command::new(in_project("scripts/stack"));
        script.args(action.split(' ')).env("STACK_DIR", self.folder.path());
        script.env("STACK_USERS", &self.users).env("STACK_BROKERS", self.brokers.to_string());
        run(&mut script, "").ok().stdout
    }

    pub fn signal(&self, server: &str, signal: &str) {
        let id = std::fs::read_to_string(self.folder.path().join(format!("{server}.pid"))).unwrap();
        run(Command::new("kill").args(["-s", signal, id.trim()]), "").ok();
    }

    /// On the open ports, where anything is allowed.
    pub fn deployment(&self) -> Deployment {
        let settings = self.run("env");
        let mut values = settings.lines().map(|line| line.split_once('=').unwrap().1.to_owned());
        Deployment::on(values.next().unwrap(), values.next().unwrap())
    }

    pub fn address(&self, listener: &str) -> String {
        let port = std::fs::read_to_string(self.folder.path().join(format!("{listener}.port"))).unwrap();
        format!("127.0.0.1:{}", port.trim())
    }

    /// A final `*` makes `name` a prefix. rdkafka has no call for this, so it is CreateAcls v1 by hand.
    pub fn allow(&self, user: &str, operation: &str, resource: &str, name: &str) {
        const HEADER: [u8; 10] = [0, 30, 0, 1, 0, 0, 0, 0, 0, 0];
        const ALLOW: u8 = 3;
        let code = |codes: &[(&str, u8)], word| codes.iter().find(|(known, _)| *known == word).expect(word).1;
        let resource = code(&[("Topic", 2), ("Group", 3), ("TransactionalId", 5)], resource);
        let operations = [("Read", 3), ("Write", 4), ("Create", 5), ("Describe", 8), ("DescribeConfigs", 10)];
        let (name, pattern) = name.strip_suffix('*').map_or((name, 3), |prefix| (prefix, 4));
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let request = [
            &HEADER[..],
            &1_u32.to_be_bytes(),
            &[resource],
            &text(name),
            &[pattern],
            &text(&format!("User:{user}")),
            &text("*"),
            &[code(&operations, operation), ALLOW],
        ]
        .concat();
        let mut broker = TcpStream::connect(self.address("kafka")).unwrap();
        broker.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).unwrap();
        let mut answer = [0; 18];
        broker.read_exact(&mut answer).unwrap();
        assert_eq!(answer[16..], [0, 0], "the error code");
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.run("down");
    }
}

/// A new authority in `ca.pem`, and in `server.pem` a key with its certificate for 127.0.0.1.
pub fn certificates() -> TempDir {
    let folder = TempDir::new().unwrap();
    for own in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.crt -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2";
        let words = words.split_whitespace().chain(own.split_whitespace());
        run(Command::new("openssl").args(words).current_dir(&folder), "").ok();
    }
    let parts = ["server.key", "server.crt"].map(|name| std::fs::read(folder.path().join(name)).unwrap());
    std::fs::write(folder.path().join("server.pem"), parts.concat()).unwrap();
    folder
}
