//! Repeated starts of a command, against the agent running as an ordinary program.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use aenv_api::agent::connect::{Code, Decoder, Frame, STREAM_CONTENT_TYPE, encode_message};
use aenv_api::agent::process::{Event, EventResponse, ProcessConfig, START, StartRequest};
use aenv_api::agent::repeat::ID_HEADER;

/// How many results the agent keeps.
const KEPT_RESULTS: usize = 1024;

struct Agent {
    process: Child,
    address: SocketAddr,
}

impl Agent {
    fn spawn() -> Self {
        // One at a time, or the other test could be given the same port, or its child could hold this one's listener.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_aenv-guest"));
        let mut process = command.arg(address.to_string()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "aenv-guest: ready\n");
        Self { process, address }
    }

    /// Runs a shell script under a call ID, and gives its exit code or the call's error.
    fn run(&self, id: &str, script: &str) -> Result<i32, Code> {
        let args = vec!["-c".into(), script.into()];
        let process = ProcessConfig { cmd: "/bin/sh".into(), args, ..Default::default() };
        let body = encode_message(&StartRequest { process, stdin: Some(false), ..Default::default() });
        // HTTP/1.0 gets a reply that is not chunked.
        let head = format!(
            "POST {START} HTTP/1.0\r\ncontent-type: {STREAM_CONTENT_TYPE}\r\n{ID_HEADER}: {id}\r\n\
             content-length: {}\r\n\r\n",
            body.len()
        );
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).unwrap();

        let head_length = reply.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
        let mut decoder = Decoder::default();
        decoder.push(&reply[head_length..]);
        loop {
            match decoder.next_frame().unwrap().unwrap() {
                Frame::Message(EventResponse { event: Event::End(end) }) => return Ok(end.exit_code),
                Frame::Message(_) => {}
                Frame::End(outcome) => return Err(outcome.unwrap_err().code),
            }
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn counted(runs: &Path) -> String {
    format!("echo ran >>{}; exit 3", runs.display())
}

#[test]
fn attempts_that_arrive_together_share_one_run() {
    let agent = Agent::spawn();
    let runs = tempfile::NamedTempFile::new().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(agent.run("one", &counted(runs.path())), Ok(3)));
        }
    });
    assert_eq!(fs::read_to_string(runs.path()).unwrap(), "ran\n");
}

#[test]
fn a_command_whose_result_is_gone_is_not_run_again() {
    let agent = Agent::spawn();
    let runs = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(agent.run("first", &counted(runs.path())), Ok(3));
    for index in 0..=KEPT_RESULTS {
        assert_eq!(agent.run(&index.to_string(), ""), Ok(0));
    }
    assert_eq!(agent.run("first", &counted(runs.path())), Err(Code::FailedPrecondition));
    assert_eq!(fs::read_to_string(runs.path()).unwrap(), "ran\n");
}
