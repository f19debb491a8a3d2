//! Noting each command on its way to the agent, so that a sandbox's record has even the one that crashed its guest.

use aenv_api::{
    activity::Command,
    agent::{
        connect::{self, Decoder, Frame},
        process::StartRequest,
        repeat::ID_HEADER,
    },
    service,
};
use aenv_node::Link;
use axum::{body::Body, extract::Request};
use http_body_util::BodyExt;
use jiff::Timestamp;

/// A longer request passes unread, and only the agent's journal has its command.
const LONGEST_READ: usize = 64 << 10;

/// Takes a request that starts a command. Its body passes on unchanged, and as it comes.
pub fn noting(request: Request, link: Link) -> Request {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok()).map(str::to_owned);
    let user = header("authorization").and_then(|value| connect::authorized_user(&value)).unwrap_or_default();
    let (service, mut call_id) = (header(service::HEADER), header(ID_HEADER));
    let mut decoder = Some(Decoder::default());
    let mut length = 0;
    request.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let data = frame.data_ref().map_or(&[][..], |data| data);
            length += data.len();
            let Some(mut reading) = decoder.take().filter(|_| length <= LONGEST_READ) else { return frame };
            reading.push(data);
            match reading.next_frame::<StartRequest>() {
                Ok(None) => decoder = Some(reading),
                Ok(Some(Frame::Message(StartRequest { process, .. }))) => {
                    let words = [&process.cmd].into_iter().chain(&process.args);
                    link.note_command(call_id.take(), Command::new(Timestamp::now(), words, &user, service.as_deref()));
                }
                _ => {}
            }
            frame
        }))
    })
}
