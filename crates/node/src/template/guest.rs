//! A guest that belongs to no sandbox, and the calls that a build makes to its agent. Replies are bounded, since a guest
//! is not trusted; time is bounded by the build's own limit.

use std::path::PathBuf;

use aenv_api::{
    agent::{
        ARCHIVE_PATH, FILES_PATH,
        connect::{self, Code, Decoder, Frame},
        filesystem::{self, EntryInfo, EntryResponse, ListDirRequest, ListDirResponse, PathRequest},
        process::{self, Event, EventResponse, ProcessConfig, StartRequest},
    },
    link::AGENT_PORT,
    service::{self, Container, Service, Workload},
};
use aenv_net::Observer;
use aenv_vm::ExitReason;
use axum::body::{Body, Bytes};
use http::{
    Request, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
    request::Builder,
};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::mask::Mask;
use crate::{
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    machine::{Link, agent, services},
    phases::Phases,
    run::{Contents, Run, Then},
};

pub const ROOT: &str = "root";
const LONGEST_REPLY: usize = 32 << 20;
const LONGEST_LINE: usize = 2048;
const LONGEST_COMPLAINT: usize = 1000;
/// How many refused connections a failure names.
const MOST_REFUSALS: usize = 3;

/// Takes each line of a command's output.
pub type Output<'a> = &'a (dyn Fn(&str) + Send + Sync);

pub struct Guest {
    run: Run,
    scratch: PathBuf,
    observer: Option<Observer>,
}

/// A command for `program`, which is a shell.
pub fn shell(program: &str, command: &str) -> ProcessConfig {
    ProcessConfig { cmd: program.to_owned(), args: vec!["-c".to_owned(), command.to_owned()], ..Default::default() }
}

impl Guest {
    pub fn new(mut run: Run, scratch: PathBuf) -> Self {
        Self { observer: run.slot().ok().map(|slot| slot.observer()), run, scratch }
    }

    /// Adds to the cause of a failure the connections that the guest was refused, which its programs cannot tell from a
    /// server that is down.
    async fn with_refusals(&self, cause: String) -> String {
        let Some(observer) = &self.observer else { return cause };
        let mut refusals = observer.traffic().await.map(|traffic| traffic.refusals).unwrap_or_default();
        if refusals.is_empty() {
            return cause;
        }
        refusals.sort_by_key(|refusal| std::cmp::Reverse(refusal.time));
        let latest = Vec::from_iter(refusals.iter().take(MOST_REFUSALS).map(ToString::to_string)).join(", and ");
        format!(
            "{cause}; the server refused {latest}, since private addresses are closed to builds unless its setting \
             build_endpoints has them"
        )
    }

    pub fn into_run(self) -> Run {
        self.run
    }

    pub fn link(&self) -> &Link {
        self.run.link()
    }

    /// The disk as it is now.
    pub async fn save(&mut self) -> Result<Pinned> {
        self.run.capture(Contents::Disks, Then::Continue, &Phases::start()).await
    }

    /// Where files without names can be made on the host.
    pub fn scratch(&self) -> PathBuf {
        self.scratch.clone()
    }

    /// Starts the entrypoint or the Compose project of its snapshot, and waits until that is ready.
    pub async fn start_workload(&self, output: Output<'_>) -> Result<()> {
        self.run.start_workload(|awaited| output(&format!("Not ready yet: {awaited}"))).await
    }

    /// Has the commands that follow run in a container, until [`Self::leave_container`].
    pub async fn enter_container(&self, container: Container) -> Result<()> {
        let mut step = Service::default();
        step.name = "step".to_owned();
        step.container = Some(container);
        let mut workload = Workload::default();
        workload.default_service = Some(step.name.clone());
        workload.services.push(step);
        self.while_alive(services::start(self.link(), &workload, None, |_| {})).await
    }

    /// Kills all that still runs in the container.
    pub async fn leave_container(&self) -> Result<()> {
        self.while_alive(agent::tell(self.link(), service::REMOVE_PATH)).await
    }

    /// Runs a command to its end. The inner error says how it failed. An empty `user` is the default one.
    pub async fn execute(&self, process: ProcessConfig, user: &str, output: Output<'_>) -> Result<Result<(), String>> {
        self.execute_masked(process, user, output, None).await
    }

    /// Like [`Self::execute`], with secrets taken out of the output.
    pub async fn execute_masked(
        &self,
        process: ProcessConfig,
        user: &str,
        output: Output<'_>,
        mask: Option<&Mask>,
    ) -> Result<Result<(), String>> {
        let start = connect::encode_message(&StartRequest { process, stdin: Some(false), ..Default::default() });
        let request = Request::post(process::START).header(CONTENT_TYPE, connect::STREAM_CONTENT_TYPE);
        let mut response = self.send(request.header(AUTHORIZATION, connect::authorization(user)), start.into()).await?;
        let mut decoder = Decoder::default();
        let mut streams = [(); 2].map(|()| Lines { partial: Vec::new(), output, mask, unmasked: Vec::new() });
        self.while_alive(async {
            while let Some(frame) = response.frame().await {
                decoder.push(&frame.map_err(broken)?.into_data().unwrap_or_default());
                while let Some(frame) = decoder.next_frame::<EventResponse>().map_err(broken)? {
                    match frame {
                        Frame::Message(EventResponse { event: Event::Data(data) }) => {
                            for (lines, bytes) in streams.iter_mut().zip([data.stdout, data.stderr]) {
                                lines.push(&bytes.unwrap_or_default().0);
                            }
                        }
                        Frame::Message(EventResponse { event: Event::End(end) }) => {
                            streams.iter_mut().for_each(Lines::end);
                            let cause = shortened(&end.error.unwrap_or(end.status));
                            return Ok(match end.exit_code {
                                0 => Ok(()),
                                _ => Err(self.with_refusals(format!("it ended with {cause}")).await),
                            });
                        }
                        Frame::End(Err(error)) => return Ok(Err(shortened(&error.message))),
                        _ => {}
                    }
                }
            }
            Err(broken("a command's output ended without a result"))
        })
        .await
    }

    pub async fn stat(&self, path: &str, user: &str) -> Result<Option<EntryInfo>> {
        let request = PathRequest { path: path.to_owned() };
        let found: Option<EntryResponse> = self.call(filesystem::STAT, user, &request, Code::NotFound).await?;
        Ok(found.map(|found| found.entry))
    }

    pub async fn list(&self, path: &str) -> Result<Vec<EntryInfo>> {
        let request = ListDirRequest { path: path.to_owned(), depth: 1 };
        let found: Option<ListDirResponse> = self.call(filesystem::LIST_DIR, ROOT, &request, Code::NotFound).await?;
        Ok(found.unwrap_or_default().entries)
    }

    /// Whatever is missing of the path is made for `user`.
    pub async fn make_directory(&self, path: &str, user: &str) -> Result<()> {
        let request = PathRequest { path: path.to_owned() };
        self.call::<EntryResponse>(filesystem::MAKE_DIR, user, &request, Code::AlreadyExists).await.map(drop)
    }

    pub async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        if self.stat(path, ROOT).await?.is_none() {
            return Ok(None);
        }
        let response = self.send(Request::get(uri(FILES_PATH, [("path", path)])), Body::empty()).await?;
        Ok(Some(self.body(response).await?.into()))
    }

    /// A tar of `path`, whose top entry keeps its name unless given another.
    pub async fn pack(&self, path: &str, name: Option<&str>) -> Result<Body> {
        let query = [("path", path), ("attributes", "keep")].into_iter().chain(name.map(|name| ("name", name)));
        Ok(Body::new(self.send(Request::get(uri(ARCHIVE_PATH, query)), Body::empty()).await?))
    }

    /// Merges a tar into a directory. Without an `owner`, its entries keep theirs.
    pub async fn unpack(&self, directory: &str, owner: Option<&str>, tar: Body) -> Result<()> {
        self.put_archive(directory, owner, None, tar).await
    }

    /// Like [`Self::unpack`], but directories that exist keep their modes and owners.
    pub async fn unpack_missing(&self, directory: &str, owner: Option<&str>, tar: Body) -> Result<()> {
        self.put_archive(directory, owner, Some(("directories", "keep")), tar).await
    }

    async fn put_archive(
        &self,
        path: &str,
        owner: Option<&str>,
        option: Option<(&str, &str)>,
        tar: Body,
    ) -> Result<()> {
        let query = [("path", path), owner.map_or(("owners", "keep"), |owner| ("username", owner))];
        self.send(Request::put(uri(ARCHIVE_PATH, query.into_iter().chain(option))), tar).await.map(drop)
    }

    /// Returns nothing if the call fails with the code `expected`.
    async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        user: &str,
        request: &(impl Serialize + Sync),
        expected: Code,
    ) -> Result<Option<T>> {
        let head = Request::post(path).header(CONTENT_TYPE, connect::UNARY_CONTENT_TYPE);
        let head = head.header(AUTHORIZATION, connect::authorization(user));
        let response = self.exchange(head, serde_json::to_vec(request).map_err(broken)?.into()).await?;
        let (status, body) = (response.status(), self.body(response).await?);
        if status.is_success() {
            return connect::parse(&body).map(Some).map_err(broken);
        }
        match connect::parse::<connect::Error>(&body) {
            Ok(error) if error.code == expected => Ok(None),
            _ => Err(refusal(status, &body)),
        }
    }

    async fn send(&self, head: Builder, body: Body) -> Result<Response<Incoming>> {
        let response = self.exchange(head, body).await?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(refusal(status, &self.body(response).await?)),
        }
    }

    async fn exchange(&self, head: Builder, body: Body) -> Result<Response<Incoming>> {
        let request = head.body(body).map_err(broken)?;
        self.while_alive(async { self.link().send(AGENT_PORT, request).await.map_err(broken) }).await
    }

    async fn body(&self, response: Response<Incoming>) -> Result<Bytes> {
        let body = Limited::new(response, LONGEST_REPLY);
        self.while_alive(async { Ok(body.collect().await.map_err(broken)?.to_bytes()) }).await
    }

    /// A guest that has ended cannot close its connections.
    pub async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            () = self.run.exited() => Err(self.death().await),
        }
    }

    /// A step that crashes its guest is the client's to mend, but a fault of the guest's disk or hypervisor is not.
    async fn death(&self) -> Error {
        let exit = self.run.machine().vm().exit().await;
        let cause = match exit.reason {
            ExitReason::Crash | ExitReason::Killed => Error::unavailable(exit.to_string()).advise("try again"),
            _ => Error::invalid(exit.to_string()),
        };
        self.run.machine().resources().explain(cause).await.context("its sandbox ended")
    }
}

fn uri<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    format!("{path}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("the guest's agent failed: {cause}"))
}

fn refusal(status: StatusCode, body: &[u8]) -> Error {
    #[derive(Deserialize)]
    struct Refusal {
        message: String,
    }
    serde_json::from_slice(body)
        .map_or_else(|_| broken(status), |Refusal { message }| Error::invalid(shortened(&message)))
}

fn shortened(text: &str) -> String {
    text.chars().take(LONGEST_COMPLAINT).collect()
}

/// Cuts one stream of output into lines. A carriage return ends one too, so that progress bars show as they move.
struct Lines<'a> {
    partial: Vec<u8>,
    output: Output<'a>,
    mask: Option<&'a Mask>,
    /// What the mask has yet to release.
    unmasked: Vec<u8>,
}

impl Lines<'_> {
    fn push(&mut self, bytes: &[u8]) {
        let Some(mask) = self.mask else { return self.cut(bytes) };
        self.unmasked.extend(bytes);
        let released = mask.release(&mut self.unmasked, false);
        self.cut(&released);
    }

    fn end(&mut self) {
        let rest = self.mask.map(|mask| mask.release(&mut self.unmasked, true));
        self.cut(&rest.unwrap_or_default());
        self.finish();
    }

    fn cut(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let starts_letter = byte & 0xc0 != 0x80;
            if matches!(byte, b'\n' | b'\r') || self.partial.len() >= LONGEST_LINE + 3 * usize::from(!starts_letter) {
                self.finish();
            }
            if !matches!(byte, b'\n' | b'\r' | 0) {
                self.partial.push(byte);
            }
        }
    }

    fn finish(&mut self) {
        if !self.partial.is_empty() {
            (self.output)(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
        }
    }
}
