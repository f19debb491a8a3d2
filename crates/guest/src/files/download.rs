//! `GET /files`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::ops::Range;

use bytes::Bytes;
use futures::StreamExt;
use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderValue};

use crate::error::{Context, Result};
use crate::server::Call;
use crate::server::reply::{self, Body, Reply};

const CHUNK_SIZE: usize = 256 << 10;

/// Sends a file, or the one range of it that the request asks for.
pub async fn download(call: Call) -> Result<Reply> {
    let (path, wanted) = (call.query("path").unwrap_or_default(), call.header("range").map(str::to_owned));
    let opened = call.as_caller(move |caller| {
        let path = caller.path(&path);
        let (mut file, metadata) = super::open_regular(File::options().read(true), &path)?;
        let size = metadata.len();
        let range = wanted.and_then(|wanted| parse_range(&wanted, size));
        if let Some(range) = &range {
            file.seek(SeekFrom::Start(range.start)).or_reply(format_args!("seek in {}", path.display()))?;
        }
        // Files in /proc and /sys misstate their size, so a small one's is not believed.
        let length =
            range.as_ref().map(|range| range.end - range.start).or((size >= CHUNK_SIZE as u64).then_some(size));
        let (first, rest) =
            read(file.take(length.unwrap_or(u64::MAX))).or_reply(format_args!("read {}", path.display()))?;
        Ok((first, rest, length, range.map(|range| format!("bytes {}-{}/{size}", range.start, range.end - 1))))
    });
    let (first, rest, length, range) = opened.await?;
    let is_whole = first.len() < CHUNK_SIZE;
    let body = if is_whole {
        Body::Whole(first)
    } else {
        let rest = futures::stream::try_unfold(rest, async |file| {
            let (chunk, file) = tokio::task::spawn_blocking(|| read(file)).await??;
            Ok((!chunk.is_empty()).then_some((chunk, file)))
        });
        Body::Stream(futures::stream::iter([Ok(first)]).chain(rest).boxed_local())
    };
    let mut reply = reply::typed("application/octet-stream", body);
    if let Some(length) = length.filter(|_| !is_whole) {
        reply.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    if let Some(Ok(range)) = range.map(HeaderValue::try_from) {
        reply.headers_mut().insert(CONTENT_RANGE, range);
        reply = reply::with_status(206, reply);
    }
    Ok(reply)
}

fn read(mut file: Take<File>) -> io::Result<(Bytes, Take<File>)> {
    let mut chunk = Vec::with_capacity(CHUNK_SIZE);
    file.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut chunk)?;
    Ok((chunk.into(), file))
}

/// `None` for anything but one satisfiable range. HTTP allows answering those with the whole file.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let range = match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => size.saturating_sub(count.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size),
    };
    (!range.is_empty()).then_some(range)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_stay_inside_the_file() {
        for (text, expected) in [
            ("2-4", Some(2..5)),
            ("2-", Some(2..10)),
            ("-3", Some(7..10)),
            ("-30", Some(0..10)),
            ("0-18446744073709551615", Some(0..10)),
            ("10-", None),
            ("4-2", None),
            ("0-1,3-4", None),
        ] {
            assert_eq!(super::parse_range(&format!("bytes={text}"), 10), expected, "{text}");
        }
    }
}
