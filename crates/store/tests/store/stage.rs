//! A namespace with no way out for each test, and the servers and data in it.

use std::fs::File;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use aenv_overlaybd::{LayerWriter, ReadAt};
use aenv_store::{Cache, Location, Remote, Store};
use tokio::runtime::Runtime;

use crate::proxy::Proxy;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const BUCKET: &str = "s3://bucket/some/prefix";
const S3_PROXY: &str = "127.0.0.1:9001";

pub struct Stage {
    pub home: PathBuf,
    pub runtime: Runtime,
    servers: Vec<Child>,
}

impl Stage {
    /// Starts the calling test again in namespaces of its own. Only that run gets a stage.
    pub fn enter(tools: &[&str]) -> Option<Self> {
        if let Some(home) = std::env::var_os("ISOLATED_HOME") {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
            return Some(Self { home: home.into(), runtime, servers: Vec::new() });
        }
        if shell("id -u") != "0" {
            eprintln!("skipped: needs root");
            return None;
        }
        if let Some(missing) = tools.iter().find(|tool| shell(&format!("command -v \"{tool}\" || true")).is_empty()) {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "{missing} names no program");
            eprintln!("skipped: {missing} names no program; scripts/test installs it, the S3 server with micromamba");
            return None;
        }
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "sh", "-ec", r#"ip link set lo up; exec "$@""#, "sh"]);
        command.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
        command.args(["--include-ignored", "--nocapture"]);
        command.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH" || name == "AENV_TEST_S3_SERVER"));
        command.current_dir(home.path()).env("HOME", home.path()).env("ISOLATED_HOME", home.path());
        command.env("AWS_ACCESS_KEY_ID", "tester").env("AWS_SECRET_ACCESS_KEY", "tester-secret");
        // Nothing listens at the proxy's address: loopback must be reached directly.
        command.env("AWS_ENDPOINT_URL", format!("http://{S3_PROXY}")).env("HTTP_PROXY", "http://127.0.0.1:9");
        // A test that takes the keys away must not make the client look for an instance's role.
        command.env("AWS_METADATA_ENDPOINT", "http://127.0.0.1:9");
        if std::env::args().any(|argument| argument == "--nocapture") {
            command.stderr(Stdio::inherit());
        }
        let output = command.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(" 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
        None
    }

    /// A stage on which [`BUCKET`] is served through the proxy.
    pub fn with_s3() -> Option<(Self, Proxy)> {
        let mut stage = Self::enter(&["$AENV_TEST_S3_SERVER", "curl"])?;
        stage.start_s3("http://127.0.0.1:9000", &[("MINIO_DOMAIN", "oss-test.aliyuncs.com")]);
        Some((stage, Proxy::start(S3_PROXY, "127.0.0.1:9000")))
    }

    /// Starts MinIO with an empty bucket. For HTTPS it takes its certificate from `.minio/certs`.
    pub fn start_s3(&mut self, url: &str, settings: &[(&str, &str)]) {
        let address = url.split_once("://").unwrap().1;
        std::fs::create_dir_all(self.tmpfs("s3", "4g").join("bucket")).unwrap();
        let mut command = Command::new(std::env::var_os("AENV_TEST_S3_SERVER").unwrap());
        command.args(["server", "--quiet", "--address", address, "s3"]).env_remove("HTTP_PROXY");
        command.env("MINIO_ROOT_USER", "tester").env("MINIO_ROOT_PASSWORD", "tester-secret");
        command.envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")));
        command.envs(settings.iter().copied());
        self.serve(command, address);
        let health = format!("curl -sk --noproxy '*' -o /dev/null -w '%{{http_code}}' {url}/minio/health/cluster");
        // While MinIO starts, its port may take one connection and refuse the next.
        wait_until(|| shell(&format!("{health} || true")) == "200");
    }

    pub fn serve(&mut self, mut command: Command, address: &str) {
        self.servers.push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until(|| TcpStream::connect(address).is_ok());
    }

    /// A filesystem other than the home's.
    pub fn tmpfs(&self, name: &str, size: &str) -> PathBuf {
        shell(&format!("mkdir {name} && mount -t tmpfs -o size={size} tmpfs {name}"));
        self.home.join(name)
    }

    pub fn run<T>(&self, future: impl Future<Output = T> + Send) -> T {
        self.runtime.block_on(future)
    }

    pub fn store(&self, location: impl AsRef<Path>) -> Store {
        self.run(Store::open(location.as_ref().to_str().unwrap())).unwrap()
    }

    /// A node with the cache of this name. A previous owner's last fetches may still be ending.
    pub fn node(&self, store: &Store, cache: &str, bound: usize) -> (Remote, Cache) {
        let mut opened = None;
        wait_until(|| Cache::open(self.home.join(cache), bound as u64).map(|cache| opened = Some(cache)).is_ok());
        let cache = opened.unwrap();
        (Remote::new(store.clone(), cache.clone(), self.runtime.handle().clone()), cache)
    }

    pub fn upload(&self, remote: &Remote, bytes: &[u8]) -> Location {
        let file = tempfile::NamedTempFile::new_in(&self.home).unwrap();
        std::fs::write(&file, bytes).unwrap();
        self.run(remote.upload(file.path())).unwrap()
    }

    /// Uploads from a node that is then gone.
    pub fn publish(&self, store: &Store, bytes: &[u8]) -> Location {
        self.upload(&self.node(store, "publisher", 0).0, bytes)
    }

    /// A sealed layer of `extents` scattered sectors, and then `data`.
    pub fn layer(&self, extents: u64, data: &[u8]) -> Vec<u8> {
        let path = self.home.join("layer");
        let mut writer = LayerWriter::create(File::create(&path).unwrap(), uuid::Uuid::nil(), 1 << 40).unwrap();
        (0..extents).for_each(|index| writer.write(index * 1536, &[index as u8; 512]).unwrap());
        writer.write(1 << 30, data).unwrap();
        writer.finish().unwrap();
        std::fs::read(path).unwrap()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        for server in &mut self.servers {
            server.kill().and(server.wait()).unwrap();
        }
    }
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let (mut bytes, mut state) = (Vec::with_capacity(length + 8), (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

pub fn read(blob: &Arc<impl ReadAt>, offset: usize, length: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    blob.read_exact_at(&mut bytes, offset as u64).map(|()| bytes)
}

#[track_caller]
pub fn assert_reads(blob: &Arc<impl ReadAt>, original: &[u8], offset: usize, length: usize) {
    assert!(read(blob, offset, length).unwrap() == original[offset..][..length], "wrong bytes at {offset}+{length}");
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl std::fmt::Display>, text: &str) {
    let message = result.err().expect(text).to_string();
    assert!(message.contains(text), "expected {text:?} in {message:?}");
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let pause = || std::thread::sleep(Duration::from_millis(10));
    assert!((0..6000).any(|_| condition() || (pause(), false).1), "waited a minute in vain");
}

/// Runs a script, which must succeed, and returns its output.
#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
