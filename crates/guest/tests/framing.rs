//! The stream framing that the agent and its clients share.

use aenv_api::agent::connect::{Code, Decoder, Error, Frame, encode_end, encode_message, parse};
use aenv_api::agent::process::{Base64, DataEvent, Event, StartRequest};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

#[test]
fn frames_have_connects_layout() {
    assert_eq!(encode_message(&Event::Start { pid: 7 }), b"\0\0\0\0\x13{\"start\":{\"pid\":7}}");
    assert_eq!(encode_end(Ok(())), b"\x02\0\0\0\x02{}");
}

#[test]
fn compressed_and_oversized_frames_are_refused_from_their_header() {
    for header in [[1, 0, 0, 0, 2], [0, 0x7f, 0, 0, 0]] {
        let mut decoder = Decoder::default();
        decoder.push(&header);
        assert_eq!(decoder.next_frame::<Event>().unwrap_err().code, Code::InvalidArgument);
    }
}

#[test]
fn requests_may_have_nulls_and_unknown_fields() {
    let request: StartRequest = parse(br#"{"process":{"cmd":"ls","args":null,"new":1},"pty":null}"#).unwrap();
    assert_eq!((request.process.cmd.as_str(), request.process.args.len(), request.pty), ("ls", 0, None));
    assert!(parse::<StartRequest>(b"").is_ok());
    assert!(parse::<StartRequest>(b"{").is_err());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
    #[test]
    fn frames_survive_any_split(outputs in any::<Vec<(u64, Vec<u8>)>>(), message in any::<Option<String>>(), step in 1..300usize) {
        let event = |(offset, bytes)| Event::Data(DataEvent { stdout: Some(Base64(bytes)), offset, ..DataEvent::default() });
        let events: Vec<_> = outputs.into_iter().take(8).map(event).collect();
        let outcome = message.map_or(Ok(()), |message| Err(Error::new(Code::NotFound, message)));
        let bytes: Vec<u8> = events.iter().flat_map(encode_message).chain(encode_end(outcome.clone())).collect();
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for chunk in bytes.chunks(step) {
            decoder.push(chunk);
            frames.extend(std::iter::from_fn(|| decoder.next_frame::<Event>().unwrap()));
        }
        prop_assert!(decoder.is_empty());
        prop_assert_eq!(frames, events.into_iter().map(Frame::Message).chain([Frame::End(outcome)]).collect::<Vec<_>>());
    }
}
