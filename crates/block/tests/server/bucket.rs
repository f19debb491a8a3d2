//! Shows a directory store as an S3 bucket that can stall.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use aenv_block::Storage;

#[derive(Default)]
pub struct Bucket {
    pub stalled: AtomicBool,
    /// Requests for blobs that wait for the stall to end.
    pub waiting: AtomicUsize,
}

impl Bucket {
    /// Returns `storage` changed to read its store from here.
    pub fn serve(storage: Storage) -> (Arc<Self>, Storage) {
        let (bucket, listener) = (Arc::new(Self::default()), TcpListener::bind("127.0.0.1:0").unwrap());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (shared, directory) = (bucket.clone(), PathBuf::from(&storage.store));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (bucket, directory) = (shared.clone(), directory.clone());
                thread::spawn(move || bucket.answer(&directory, &stream));
            }
        });
        let environment =
            [("AWS_ENDPOINT", &*endpoint), ("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", "secret")];
        let environment = environment.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        (bucket, Storage { store: "s3://bucket".into(), environment, ..storage })
    }

    fn answer(&self, directory: &Path, mut stream: &TcpStream) -> io::Result<()> {
        let head = Vec::from_iter(BufReader::new(stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
        let Some(key) = head.first().and_then(|line| line.strip_prefix("GET /bucket/")?.split(' ').next()) else {
            return Ok(());
        };
        if key.starts_with("blobs/") && self.stalled.load(SeqCst) {
            self.waiting.fetch_add(1, SeqCst);
            while self.stalled.load(SeqCst) {
                thread::sleep(Duration::from_millis(10));
            }
            self.waiting.fetch_sub(1, SeqCst);
        }
        let common =
            "connection: close\r\netag: \"1\"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\ncontent-length:";
        let Ok(bytes) = std::fs::read(directory.join(key)) else {
            return write!(stream, "HTTP/1.1 404 Not Found\r\n{common} 0\r\n\r\n");
        };
        let (status, body) = match head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-')) {
            Some((first, last)) => (
                format!("206 Partial Content\r\ncontent-range: bytes {first}-{last}/{}", bytes.len()),
                &bytes[first.parse::<usize>().unwrap()..=last.parse().unwrap()],
            ),
            None => ("200 OK".into(), &bytes[..]),
        };
        stream.write_all(&[format!("HTTP/1.1 {status}\r\n{common} {}\r\n\r\n", body.len()).as_bytes(), body].concat())
    }
}
